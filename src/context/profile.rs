//! The profiler: records the time, floating-point operations and bytes of each kernel call, and prints them as a table.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use super::Caller;
use crate::base::{lock, sort_positions_by_key};

/// Once the profile has this many rows, calls with new shapes share a row, so that a long run does not keep using more
/// memory.
const MAX_ROWS: usize = 1024;
/// The number of rows that are printed. The remaining rows are summed into one line.
const SHOWN_ROWS: usize = 40;

/// The work that one kernel call does.
pub struct Work {
    pub kernel: &'static str,
    pub shapes: String,
    pub flops: f64,
    pub bytes: f64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    operation: &'static str,
    kernel: &'static str,
    shapes: String,
    source: String,
}

#[derive(Clone, Copy, Debug, Default)]
struct Row {
    calls: u64,
    time: Duration,
    flops: f64,
    bytes: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Profile(BTreeMap<Key, Row>);

#[derive(Clone, Default)]
pub struct Profiler(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    profile: Profile,
    /// The operation in progress, and the caller that its kernels are attributed to.
    operation: &'static str,
    caller: Option<Caller>,
}

impl Profiler {
    pub fn begin(&self, operation: &'static str, caller: Caller) {
        let mut state = lock(&self.0);
        (state.operation, state.caller) = (operation, Some(caller));
    }

    pub fn attribute(&self, caller: Caller) {
        lock(&self.0).caller = Some(caller);
    }

    pub fn record(&self, Work { kernel, shapes, flops, bytes }: Work, time: Duration) {
        let State { profile: Profile(rows), operation, caller } = &mut *lock(&self.0);
        let source = caller.as_ref().map(Caller::to_string).unwrap_or_default();
        let mut key = Key { operation, kernel, shapes, source };
        if rows.len() >= MAX_ROWS && !rows.contains_key(&key) {
            key.shapes = "others".into();
        }
        let row = rows.entry(key).or_default();
        row.calls += 1;
        row.time += time;
        row.flops += flops;
        row.bytes += bytes;
    }

    pub fn reset(&self) {
        lock(&self.0).profile = Profile::default();
    }

    pub fn profile(&self) -> Profile {
        lock(&self.0).profile.clone()
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let rows: Vec<_> = self.0.iter().collect();
        let mut order = Vec::from_iter(0..rows.len());
        sort_positions_by_key(&mut order, |index| Reverse(rows[index].1.time));
        let (shown, rest) = order.split_at(order.len().min(SHOWN_ROWS));
        let Some(width) = shown.iter().map(|&index| rows[index].0.shapes.len().max(6)).max() else {
            return Ok(());
        };
        let heading =
            "operation           kernel                  calls      total       each      rate";
        write!(f, "\n\n{heading}          {:<width$}  where", "shapes")?;
        for &index in shown {
            let (Key { operation, kernel, shapes, source }, &Row { calls, time, flops, bytes }) =
                rows[index];
            let (amount, unit) = if flops > 0.0 { (flops, "GFLOP/s") } else { (bytes, "GB/s") };
            let (each, rate) = (time.div_f64(calls as f64), amount / time.as_secs_f64() / 1e9);
            write!(f, "\n{operation:<20}{kernel:<20}{calls:>9}{time:>11.1?}{each:>11.1?}")?;
            write!(f, "{rate:>10.1} {unit:<9}{shapes:<width$}  {source}")?;
        }
        if !rest.is_empty() {
            let time: Duration = rest.iter().map(|&index| rows[index].1.time).sum();
            write!(f, "\n{:<49}{time:>11.1?}", format!("{} more rows", rest.len()))?;
        }
        Ok(())
    }
}
