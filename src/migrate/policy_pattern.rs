//! Matches names against the regular expression of a RabbitMQ policy.
//!
//! The broker's regular expressions are richer than those of `regex_lite`. The one missing feature
//! that policies often use is a negative lookahead at the start, as in `^(?!amq\.)`, so this module
//! evaluates such lookaheads itself.

use regex_lite::Regex;

/// This expression matches nothing. It replaces `^` for a name that a lookahead has refused.
const NO_START: &str = r"[^\s\S]";

pub struct Pattern {
    lookaheads: Vec<Regex>,
    /// This expression is the part of the pattern that follows the lookaheads.
    rest: Regex,
    /// This variant of `rest` is for a name that a lookahead refuses, which can still match an
    /// alternative after a `|`.
    rest_if_refused: Regex,
}

impl Pattern {
    /// Returns `None` for a pattern that only the broker can read.
    pub fn new(text: &str) -> Option<Self> {
        let Some(mut rest) = text.strip_prefix('^') else {
            let rest = Regex::new(text).ok()?;
            return Some(Self {
                lookaheads: Vec::new(),
                rest_if_refused: rest.clone(),
                rest,
            });
        };
        let mut lookaheads = Vec::new();
        while let Some(open) = rest.strip_prefix("(?!") {
            // The lookahead ends at the first closing parenthesis that has a valid expression
            // before it.
            let (inner, after) = open
                .match_indices(')')
                .map(|(at, _)| (&open[..at], &open[at + 1..]))
                .find(|(inner, _)| Regex::new(inner).is_ok())?;
            lookaheads.push(Regex::new(&format!("^(?:{inner})")).ok()?);
            rest = after;
        }
        if !lookaheads.is_empty() && rest.starts_with(['?', '*', '{']) {
            return None;
        }
        Some(Self {
            lookaheads,
            rest: Regex::new(&format!("^{rest}")).ok()?,
            rest_if_refused: Regex::new(&format!("{NO_START}{rest}")).ok()?,
        })
    }

    pub fn matches(&self, name: &str) -> bool {
        match self.lookaheads.iter().any(|it| it.is_match(name)) {
            true => self.rest_if_refused.is_match(name),
            false => self.rest.is_match(name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lookahead_at_the_start_is_read() {
        for (pattern, expected) in [
            ("", Some(true)),
            ("^dead", Some(false)),
            (r"^(?!amq\.).*", Some(true)),
            ("^(?!x-delayed)", Some(false)),
            (r"^(?!(amq|[)]))(?!a|x-).+$", Some(false)),
            ("^(?!x-delayed).*|dead$", Some(true)),
            ("^(?!x-delayed)?", None),
            ("^(?!x-delayed", None),
            ("(?<!live)$", None),
        ] {
            let matches = Pattern::new(pattern).map(|it| it.matches("x-delayed.dead"));
            assert_eq!(matches, expected, "{pattern}");
        }
    }
}
