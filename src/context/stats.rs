use std::fmt;

use super::profile::Profile;

/// Counts since the context was built or [reset](crate::current::reset_stats). It prints as a table,
/// with the calls, time, rate, shapes and source line of each kernel when [profiling](crate::ContextBuilder::profile).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stats {
    /// Calls of the table's compute entries.
    pub kernel_calls: u64,
    /// Evaluations of expressions that found no plan to replay, and made one.
    pub plans: u64,
    /// Buffers that the cache could not serve.
    pub allocations: u64,
    /// The bytes of this context's buffers that are in use.
    pub bytes_live: u64,
    /// The most that have been in use at once.
    pub bytes_peak: u64,
    /// The bytes of those that wait for their next use.
    pub bytes_cached: u64,
    /// The bytes copied from the host to a device.
    pub bytes_uploaded: u64,
    /// The bytes copied from a device to the host, which waited for all of the device's work.
    pub bytes_downloaded: u64,
    /// The bytes copied to the host beside later work, such as an optimiser's verdicts on its gradients.
    pub bytes_downloaded_async: u64,
    pub(super) profile: Profile,
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:<20}{:>14}", "kernel calls", self.kernel_calls)?;
        for (name, count) in [
            ("plans", self.plans),
            ("allocations", self.allocations),
            ("bytes live", self.bytes_live),
            ("bytes at the peak", self.bytes_peak),
            ("bytes cached", self.bytes_cached),
            ("bytes uploaded", self.bytes_uploaded),
            ("bytes downloaded", self.bytes_downloaded),
            ("  and asynchronously", self.bytes_downloaded_async),
        ] {
            write!(f, "\n{name:<20}{count:>14}")?;
        }
        self.profile.fmt(f)
    }
}
