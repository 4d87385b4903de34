use std::fmt;

use super::profile::Profile;

/// A context's statistics since it was built or [reset](crate::current::reset_stats).
///
/// It prints as a table. With [profiling](crate::ContextBuilder::profile) on, the table also lists the call count,
/// time, throughput, shapes and source line of each kernel.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stats {
    /// The number of kernel calls.
    pub kernel_calls: u64,
    /// The number of plans made, which is the number of expression evaluations that missed the plan cache.
    pub plans: u64,
    /// The number of buffers that were newly allocated because the cache had none to reuse.
    pub allocations: u64,
    /// The bytes of this context's buffers that are in use, like `torch.cuda.memory_allocated`.
    pub bytes_live: u64,
    /// The peak of `bytes_live`, like `torch.cuda.max_memory_allocated`.
    pub bytes_peak: u64,
    /// The bytes of unused buffers that the cache keeps for reuse.
    pub bytes_cached: u64,
    /// The bytes copied from the host to a device.
    pub bytes_uploaded: u64,
    /// The bytes copied from a device to the host synchronously, after waiting for all of the device's work.
    pub bytes_downloaded: u64,
    /// The bytes copied to the host asynchronously, while later work runs. An example is the result of an optimiser's
    /// gradient check.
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
