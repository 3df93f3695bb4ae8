//! Finds cycles among the exchanges that route to each other, by bindings or as alternate
//! exchanges.
//!
//! The broker takes a message through each exchange only once, so a cycle is normally harmless. But
//! xdelay publishes a message from a front anew, so a cycle through a front would never end.

use std::collections::{HashMap, HashSet};

use super::definitions::Definitions;
use crate::names::behind_front;

#[derive(Default)]
pub struct ExchangeGraph<'a>(HashMap<(&'a str, &'a str), Vec<&'a str>>);

impl<'a> ExchangeGraph<'a> {
    pub fn new(definitions: &'a Definitions) -> Self {
        let mut graph = Self::default();
        for binding in definitions.section("bindings") {
            if binding.text("destination_type") == "exchange" {
                graph.add_edge(
                    binding.text("vhost"),
                    binding.text("source"),
                    binding.text("destination"),
                );
            }
        }
        let alternates: Vec<_> = definitions
            .section("policies")
            .map(|policy| (policy.text("definition/alternate-exchange"), policy))
            .filter(|(alternate, _)| !alternate.is_empty())
            .map(|(alternate, policy)| (alternate, policy.policy_matcher()))
            .collect();
        for exchange in definitions.section("exchanges") {
            let (vhost, name) = (exchange.text("vhost"), exchange.text("name"));
            graph.add_edge(vhost, name, exchange.text("arguments/alternate-exchange"));
            for (alternate, _) in alternates
                .iter()
                .filter(|(_, applies)| applies(vhost, name))
            {
                graph.add_edge(vhost, name, alternate);
            }
        }
        graph
    }

    /// If a path leads from `start` back to `start`, returns the last exchange before it gets
    /// there.
    pub fn last_in_cycle(&self, vhost: &'a str, start: &'a str) -> Option<&'a str> {
        let (mut seen, mut unvisited) = (HashSet::new(), vec![start]);
        while let Some(from) = unvisited.pop() {
            for &to in self.0.get(&(vhost, from)).into_iter().flatten() {
                if to == start {
                    return Some(from);
                }
                if seen.insert(to) {
                    unvisited.push(to);
                }
            }
        }
        None
    }

    fn add_edge(&mut self, vhost: &'a str, from: &'a str, to: &'a str) {
        if !to.is_empty() {
            self.0
                .entry((vhost, from))
                .or_default()
                .push(behind_front(to));
        }
    }
}
