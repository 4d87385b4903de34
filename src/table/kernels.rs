//! The `Kernels` trait that every back end implements, and the settings that a kernel table exchanges with its context.

use std::{fmt, sync::Arc};

use super::{Call, FastPath, Op, Query};
use crate::{
    base::Result,
    memory::{Cache, Memory},
};

/// A kernel table: the set of kernels that runs operations on one device.
///
/// Each context opens its own table, and calls it from one thread at a time.
///
/// Every method forwards to [`Kernels::base`] by default. A kernel must not call the crate's operations: if it does,
/// they return a `Device` error.
///
/// ```
/// # use blobmath::{kernels::*, *};
/// /// Supports copies and nothing else.
/// struct Copier;
///
/// impl Kernels for Copier {
///     fn run(&self, mut call: Call) -> Result<()> {
///         if let (Some(op::Eval { .. }), [Pass { program, .. }]) = (call.operation(), call.passes())
///             && let (Op::Copy, [from]) = (program.steps[0].op(), program.inputs)
///         {
///             return (0..from.len()).try_for_each(|at| call.output().set(at, from.get(at)?));
///         }
///         Err(call.unsupported())
///     }
/// }
///
/// Context::new(register("copier", |_| Ok(Copier))?)?.pin()?;
/// let mut b = [0; 2];
/// copy([1, 2], &mut b)?;
/// assert!(b == [1, 2] && scale(2, &mut b).is_err());
/// # Ok::<(), Error>(())
/// ```
pub trait Kernels: Send {
    /// The kernel table that handles every method which this table does not override.
    fn base(&self) -> Option<&dyn Kernels> {
        None
    }

    /// A human-readable description of the hardware.
    fn describe(&self) -> String {
        self.base().map_or_else(|| "a user's own kernel table".into(), Kernels::describe)
    }

    /// The memory that operands must be in, or `None` for host memory. The context calls this method once.
    fn memory(&self) -> Option<Arc<dyn Memory>> {
        self.base()?.memory()
    }

    /// How much fused work one call may carry. The context calls this method once.
    fn fusion(&self) -> Fusion {
        self.base().map_or(Fusion::NONE, Kernels::fusion)
    }

    /// Whether the table has a kernel for this operation on these inputs. Without a base, the default is `false`.
    ///
    /// An unsupported operation is decomposed into other operations. If it has no decomposition, it is passed to
    /// [`Kernels::run`] anyway. The same query must always get the same answer.
    fn supports(&self, query: Query) -> bool {
        self.base().is_some_and(|base| base.supports(query))
    }

    /// Runs a call. A call that fails must do so before it writes any output, unless the device itself has failed.
    /// Without a base, the default is an `Unsupported` error.
    fn run(&self, call: Call) -> Result<()> {
        match self.base() {
            Some(base) => base.run(call),
            None => Err(call.unsupported()),
        }
    }

    /// Waits until all earlier calls have finished.
    fn synchronize(&self) -> Result<()> {
        self.base().map_or(Ok(()), Kernels::synchronize)
    }

    #[doc(hidden)]
    fn fast_path(&self) -> Option<Box<dyn FastPath>> {
        None
    }

    #[doc(hidden)]
    fn graph_capture(&self) -> Option<Arc<dyn GraphCapture>> {
        None
    }
}

/// The set of opcodes that a kernel table receives directly, without decomposition.
#[derive(Clone, Copy)]
pub struct Opcodes(u128);

impl Opcodes {
    pub fn of(table: &dyn Kernels) -> Opcodes {
        let query = |op| Query { operation: op, has_host_kernel: false, inputs: &|_| None };
        let lacked =
            Op::ALL.iter().filter(|&op| op.has_decomposition() && !table.supports(query(op)));
        Opcodes(!lacked.fold(0, |set, op| set | 1 << op.number()))
    }

    #[inline]
    pub fn has(self, op: Op) -> bool {
        self.0 >> op.number() & 1 == 1
    }
}

/// Lets a kernel table defer the calls of a cached plan, and submit them to its device as one graph.
pub trait GraphCapture: Send + Sync {
    fn begin(&self);

    /// Called once after each `begin`, even if a call in between has failed.
    fn end(&self) -> Result<()>;
}

/// The limits on how much work a kernel table accepts in one call. The planner splits anything larger.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fusion {
    pub(crate) steps: usize,
    pub(crate) inputs: usize,
    pub(crate) epilogues: bool,
    /// Whether the table multiplies in bf16 when the precision allows it, and so benefits from matmul operands that are
    /// stored as bf16.
    pub(crate) narrow_factors: bool,
}

impl Fusion {
    /// No fusion: each program has one step, and matrix products have no epilogue.
    pub const NONE: Fusion =
        Fusion { steps: 1, inputs: 4, epilogues: false, narrow_factors: false };

    /// Full fusion: programs may have any size, and may be used as epilogues.
    pub const ALL: Fusion = Fusion { steps: 8192, inputs: 8192, epilogues: true, ..Fusion::NONE };

    /// Limits the number of steps and inputs in a program. Neither limit can go below its value in [`Fusion::NONE`].
    ///
    /// ```
    /// # use blobmath::kernels::Fusion;
    /// assert_eq!(Fusion::ALL.programs(0, 0).epilogues(false), Fusion::NONE);
    /// ```
    #[must_use]
    pub fn programs(self, steps: usize, inputs: usize) -> Fusion {
        let (least, most) = (Fusion::NONE, Fusion::ALL);
        Fusion {
            steps: steps.clamp(least.steps, most.steps),
            inputs: inputs.clamp(least.inputs, most.inputs),
            ..self
        }
    }

    /// Sets whether matrix products accept an epilogue, which is an element-wise program applied to their result.
    ///
    /// ```
    /// # use blobmath::kernels::Fusion;
    /// assert_eq!(Fusion::NONE.programs(usize::MAX, usize::MAX).epilogues(true), Fusion::ALL);
    /// ```
    #[must_use]
    pub fn epilogues(self, epilogues: bool) -> Fusion {
        Fusion { epilogues, ..self }
    }
}

/// The settings that a context passes to the kernel table that it opens.
#[derive(Clone)]
pub struct Setup {
    pub(crate) ordinal: usize,
    pub(crate) threads: usize,
    pub(crate) cache: Arc<Cache>,
}

impl Setup {
    /// The number after the colon in the device's name, or 0.
    ///
    /// ```
    /// # use blobmath::{kernels::*, *};
    /// # struct Mine;
    /// # impl Kernels for Mine {}
    /// register("mine", |setup| {
    ///     assert_eq!(setup.ordinal(), 3);
    ///     Ok(Mine)
    /// })?;
    /// Context::new("mine:3".parse()?)?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// How many threads one call may use, the caller included.
    ///
    /// ```
    /// # use blobmath::{kernels::*, *};
    /// # struct Mine;
    /// # impl Kernels for Mine {}
    /// register("mine", |setup| {
    ///     assert_eq!(setup.threads(), 5);
    ///     Ok(Mine)
    /// })?;
    /// Context::builder("mine".parse()?).threads(5).build()?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn threads(&self) -> usize {
        self.threads
    }
}

impl fmt::Debug for Setup {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Setup")
            .field("ordinal", &self.ordinal)
            .field("threads", &self.threads)
            .finish()
    }
}
