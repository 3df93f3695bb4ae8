//! One message, queue or limit does not stop the intake.

mod full_store;
mod limits;
mod poison;
mod queue_outages;

use crate::support::{Sidecar, Vhost, xdelay};

/// Returns all that the doctor prints, for a sidecar with a front for `orders`.
async fn doctor(vhost: &Vhost, sidecar: &Sidecar) -> String {
    let mut command = xdelay();
    command.args(["doctor", "--amqp-url", &vhost.url()]);
    command.args(["--front", "orders", "--data-dir"]);
    let output = command.arg(&sidecar.setup.data_dir).output().await.unwrap();
    String::from_utf8(output.stdout).unwrap()
}
