//! This file reads values out of one scrape of `/metrics`.

pub struct Metrics(pub String);

impl Metrics {
    /// Returns the sum of the series that match a selector such as `name` or `name{a="1",b="2"}`,
    /// or `None` if no series matches. Label values must hold no commas.
    pub fn find(&self, selector: &str) -> Option<f64> {
        let (name, labels) = split(selector);
        self.0
            .lines()
            .filter(|line| line.starts_with(name))
            .filter_map(|line| {
                let (series, value) = line.rsplit_once(' ')?;
                let (its_name, its_labels) = split(series);
                let matches = its_name == name && labels.iter().all(|l| its_labels.contains(l));
                matches.then(|| value.parse::<f64>().unwrap())
            })
            .reduce(|sum, value| sum + value)
    }

    /// Works like `find`, but returns 0 for a series that has not appeared yet.
    pub fn sum(&self, selector: &str) -> f64 {
        self.find(selector).unwrap_or(0.0)
    }
}

fn split(series: &str) -> (&str, Vec<&str>) {
    match series.split_once('{') {
        Some((name, labels)) => (name, labels.trim_end_matches('}').split(',').collect()),
        None => (series, Vec::new()),
    }
}
