//! Builds the `rabbitmqctl` commands that the doctor suggests as fixes, with every name quoted for
//! a shell.

use itertools::Itertools;

use crate::names::OWN_PATTERN;
use crate::shell::quote;

/// Returns the lines that give `user` all rights to xdelay's names, and the right to write to
/// `exchanges`, or to every exchange if that list is empty.
pub fn set_permissions(vhost: &str, user: &str, exchanges: &[String]) -> Vec<String> {
    let write = match exchanges {
        [] => ".*".into(),
        _ => {
            let targets = exchanges.iter().map(|name| match &**name {
                "" => "amq[.]default".into(),
                name => literal_pattern(name),
            });
            format!("^({OWN_PATTERN}|{})$", targets.format("|"))
        }
    };
    let own = format!("^{OWN_PATTERN}$");
    let [vhost, user, own, write] = [vhost, user, &own, &write].map(quote);
    vec![
        "# This replaces the user's patterns: see docs/operations.md#permissions".into(),
        format!("rabbitmqctl set_permissions -p {vhost} {user} {own} {write} {own}"),
    ]
}

pub fn delete_queue(vhost: &str, name: &str) -> String {
    let [vhost, name] = [vhost, name].map(quote);
    format!("rabbitmqctl delete_queue -p {vhost} {name}")
}

/// Returns an `eval` command, because `rabbitmqctl` has no command that deletes an exchange.
pub fn delete_exchange(vhost: &str, name: &str) -> String {
    let exchange = format!("rabbit_misc:r(<<{vhost:?}/utf8>>, exchange, <<{name:?}/utf8>>)");
    let call = format!(r#"rabbit_exchange:delete({exchange}, false, <<"xdelay doctor">>)."#);
    format!("rabbitmqctl eval {}", quote(&call))
}

fn literal_pattern(name: &str) -> String {
    let escaped = name.chars().flat_map(|c| {
        let escape = r"\.^$|?*+()[]{}".contains(c).then_some('\\');
        escape.into_iter().chain([c])
    });
    escaped.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text_in_the_shell_and_in_the_pattern() {
        let fix = set_permissions("a b", "o'neil;", &["pay.$(id)|.*".into(), String::new()]);
        assert_eq!(
            fix[1],
            r"rabbitmqctl set_permissions -p 'a b' 'o'\''neil;' '^x-delayed([.].*)?$' '^(x-delayed([.].*)?|pay\.\$\(id\)\|\.\*|amq[.]default)$' '^x-delayed([.].*)?$'"
        );
    }
}
