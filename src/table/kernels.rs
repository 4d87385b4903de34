use std::{fmt, sync::Arc};

use super::{Call, Op, Query, ShortWay};
use crate::{
    base::Result,
    memory::{Cache, Memory},
};

/// A device's kernels. Each context opens a table of its own, and calls it from one thread at a time.
///
/// Every method forwards to [`Kernels::base`] by default. A kernel must not call the crate's operations:
/// they answer with a `Device` error.
///
/// ```
/// # use blobmath::{kernels::*, *};
/// /// Copies, and does nothing else.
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
    /// The table that serves whatever this one does not override.
    fn base(&self) -> Option<&dyn Kernels> {
        None
    }

    /// The hardware, for people.
    fn describe(&self) -> String {
        self.base().map_or_else(|| "a user's own kernel table".into(), Kernels::describe)
    }

    /// Where operands must be, or `None` for the host's memory. Asked once.
    fn memory(&self) -> Option<Arc<dyn Memory>> {
        self.base()?.memory()
    }

    /// How much work one call may carry. Asked once.
    fn fusion(&self) -> Fusion {
        self.base().map_or(Fusion::NONE, Kernels::fusion)
    }

    /// Whether it has a kernel for this operation on these inputs. Without a base, the default is no.
    ///
    /// An operation that it does not support is decomposed into others. One that has no decomposition comes
    /// to [`Kernels::run`] all the same. The answer to a query must not change.
    fn supports(&self, query: Query) -> bool {
        self.base().is_some_and(|base| base.supports(query))
    }

    /// Runs a call. If it fails, it must do so before it writes, unless the device itself has failed.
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
    fn short_way(&self) -> Option<Box<dyn ShortWay>> {
        None
    }

    #[doc(hidden)]
    fn graph_capture(&self) -> Option<Arc<dyn GraphCapture>> {
        None
    }
}

/// The opcodes that a table gets as they are.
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

/// A table that may hold the calls of a cached plan back, and give them to its device as one.
pub trait GraphCapture: Send + Sync {
    fn begin(&self);

    /// Follows each `begin`, also where a call between them has failed.
    fn end(&self) -> Result<()>;
}

/// How much work a table takes in one call. The planner splits whatever is larger.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fusion {
    pub(crate) steps: usize,
    pub(crate) inputs: usize,
    pub(crate) epilogues: bool,
    /// Whether it multiplies in bf16 where the precision allows, and so gains from factors that are stored as bf16.
    pub(crate) narrow_factors: bool,
}

impl Fusion {
    /// Programs of one step, and products without an epilogue.
    pub const NONE: Fusion =
        Fusion { steps: 1, inputs: 4, epilogues: false, narrow_factors: false };

    /// Programs of any size, also as epilogues.
    pub const ALL: Fusion = Fusion { steps: 8192, inputs: 8192, epilogues: true, ..Fusion::NONE };

    /// Limits the steps and the inputs of a program, but not below those of [`Fusion::NONE`].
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

    /// Says whether products take an epilogue.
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

/// What a context tells the table that it opens.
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
