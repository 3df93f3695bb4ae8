//! Shows Prometheus a 0 at the first scrape of each new counter or histogram.
//!
//! `increase` and `rate` count from a series' first sample. A series that begins at 1, as a new
//! target's does, would lose its first events.

use foldhash::HashSet;
use parking_lot::Mutex;
use prometheus::proto::{Counter, MetricFamily, MetricType};

/// This set has the name and the label values of each series that Prometheus has been shown.
#[derive(Default)]
pub struct ScrapedSeries(Mutex<HashSet<Vec<String>>>);

impl ScrapedSeries {
    /// Sets each counter and histogram to 0 if no earlier scrape has included it.
    pub fn zero_new_series(&self, families: &mut [MetricFamily]) {
        let mut scraped = self.0.lock();
        for family in families {
            let (name, kind) = (family.name().to_owned(), family.get_field_type());
            if !matches!(kind, MetricType::COUNTER | MetricType::HISTOGRAM) {
                continue;
            }
            for series in family.mut_metric() {
                let labels = series.get_label().iter().map(|it| it.value().to_owned());
                if !scraped.insert(labels.chain([name.clone()]).collect()) {
                    continue;
                }
                series.set_counter(Counter::default());
                let mut buckets = series.get_histogram().get_bucket().to_vec();
                buckets.iter_mut().for_each(|it| it.set_cumulative_count(0));
                let mut histogram = prometheus::proto::Histogram::default();
                histogram.set_bucket(buckets);
                series.set_histogram(histogram);
            }
        }
    }
}
