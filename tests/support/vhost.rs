//! This file creates a vhost for one test, with its users and policies.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

use super::broker::Broker;
use super::client::Client;
use super::http::Management;

#[derive(Clone)]
pub struct Vhost {
    pub name: String,
    /// Clients reach the vhost on this AMQP port.
    pub port: u16,
    pub management: Management,
}

/// These vhosts are deleted when their test's thread ends, because the idle quorum queues of
/// hundreds of tests slow a shared broker down.
struct Created(Vec<Vhost>);

thread_local! {
    static CREATED: RefCell<Created> = const { RefCell::new(Created(Vec::new())) };
}

impl Drop for Created {
    fn drop(&mut self) {
        for Vhost {
            name, management, ..
        } in self.0.drain(..)
        {
            let url = format!(
                "http://guest:guest@127.0.0.1:{}/api/vhosts/{name}",
                management.port
            );
            // The test's own broker may be gone by now.
            let request = ureq::delete(url).config().proxy(None).build();
            std::thread::spawn(move || request.call().is_ok());
        }
    }
}

#[derive(Clone)]
pub struct User {
    pub name: String,
    pub password: String,
}

impl User {
    pub fn guest() -> Self {
        Self {
            name: "guest".into(),
            password: "guest".into(),
        }
    }
}

impl Vhost {
    /// Creates a vhost on the shared broker, in which `guest` has every permission.
    pub async fn new() -> Self {
        Broker::shared().await.vhost().await
    }

    pub(super) async fn create(broker: &Broker) -> Self {
        let vhost = Self {
            name: unique("vhost"),
            port: broker.port,
            management: broker.management,
        };
        vhost.declare().await;
        CREATED.with_borrow_mut(|it| it.0.push(vhost.clone()));
        vhost
    }

    /// Lets the vhost outlive the test that has created it.
    pub fn keep(self) -> Self {
        CREATED.with_borrow_mut(|it| it.0.retain(|other| other.name != self.name));
        self
    }

    /// Creates the vhost on the broker, for example after `delete`.
    pub async fn declare(&self) {
        let path = format!("vhosts/{}", self.name);
        self.management.put(&path, json!({})).await;
        self.permit(&User::guest(), ".*", ".*", ".*").await;
    }

    pub async fn delete(&self) {
        let path = format!("vhosts/{}", self.name);
        self.management.delete(&path).await;
    }

    pub fn url(&self) -> String {
        self.url_as(&User::guest())
    }

    pub fn url_as(&self, user: &User) -> String {
        let User { name, password } = user;
        format!(
            "amqp://{name}:{password}@127.0.0.1:{}/{}",
            self.port, self.name
        )
    }

    /// Returns the same vhost, reached through a proxy's or a gateway's port.
    pub fn via(&self, port: u16) -> Self {
        Self {
            port,
            ..self.clone()
        }
    }

    pub async fn client(&self) -> Client {
        Client::connect(&self.url()).await
    }

    /// Creates a user with every permission in this vhost. Commas separate the `tags`.
    pub async fn user(&self, tags: &str) -> User {
        let user = User {
            name: unique("user"),
            password: unique("s3cret"),
        };
        let account = json!({ "password": user.password, "tags": tags });
        let path = format!("users/{}", user.name);
        self.management.put(&path, account).await;
        self.permit(&user, ".*", ".*", ".*").await;
        user
    }

    pub async fn permit(&self, user: &User, configure: &str, write: &str, read: &str) {
        let rights = json!({ "configure": configure, "write": write, "read": read });
        self.put("permissions", &user.name, rights).await;
    }

    /// Limits the routing keys that `user` may publish with to a topic exchange.
    pub async fn permit_topics(&self, user: &User, exchange: &str, write: &str) {
        let rights = json!({ "exchange": exchange, "write": write, "read": ".*" });
        self.put("topic-permissions", &user.name, rights).await;
    }

    pub async fn policy(&self, pattern: &str, definition: Value) {
        let policy = json!({ "pattern": pattern, "definition": definition, "apply-to": "all" });
        self.put("policies", &unique("policy"), policy).await;
    }

    async fn put(&self, kind: &str, name: &str, json: Value) {
        let path = format!("{kind}/{}/{name}", self.name);
        self.management.put(&path, json).await;
    }
}

fn unique(prefix: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    format!("{prefix}-{}", NEXT.fetch_add(1, Ordering::Relaxed))
}
