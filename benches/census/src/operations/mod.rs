//! Lists every public operation with its *twins*: the equivalent calls in NumPy and in PyTorch.
//!
//! A twin is a Python expression that may use the operands' names, `out`, `dtype`, `shape`, `axis`, `n` and `k`. A bare
//! function name means that function, called with all operands and `out=out`. An empty string means that the library
//! has no equivalent.

mod composed;
mod element_wise;
#[cfg(feature = "fft")]
mod fourier;
mod functions;
mod indexing;
mod layers;
#[cfg(feature = "linalg")]
mod linear_algebra;
mod reductions;
mod shapes;
#[cfg(test)]
mod tests;

use blobmath::{Blob, DType, DType::*, Expr, Result, assign};

use crate::{
    case::{Case, Geometry},
    operands::{Content, Given, Operand},
    peer::Library,
};

pub fn all() -> Vec<Operation> {
    let families = [
        element_wise::all,
        functions::all,
        indexing::all,
        layers::all,
        reductions::all,
        shapes::all,
        composed::all,
        #[cfg(feature = "linalg")]
        linear_algebra::all,
        #[cfg(feature = "fft")]
        fourier::all,
    ];
    families.into_iter().flat_map(|family| family()).collect()
}

const ANY: &[DType] = &[F32, F64, F16, BF16, I8, U8, I16, U16, I32, U32, I64, U64, Bool];
const NUMBERS: &[DType] = ANY.split_at(12).0;
const FLOATS: &[DType] = ANY.split_at(4).0;
const INTEGERS: &[DType] = NUMBERS.split_at(4).1;
const BITS: &[DType] = ANY.split_at(4).1;

const fn whole(name: &'static str, content: Content) -> Operand {
    Operand { name, shape: |case| case.dims.clone(), content }
}

const fn shaped(name: &'static str, shape: fn(&Case) -> Vec<usize>) -> Operand {
    Operand { name, shape, content: X.content }
}

const X: Operand = whole("x", Content::Data(-3.0, 3.0));
const Y: Operand = whole("y", X.content);
const POSITIVE: Operand = whole("x", Content::Data(0.1, 10.0));
const DIVISOR: Operand = whole("y", Content::Between(1.0, 100.0));
const MASK: Operand = whole("m", Content::Mask);

type Value = for<'a> fn(&'a Given) -> Expr<'a>;

#[derive(Clone, Copy)]
pub enum Ours {
    /// An expression, which is assigned to the output.
    Value(Value),
    /// A function that returns a new blob, which replaces the output.
    Blob(fn(&Given) -> Result<Blob>),
    /// An expression that initialises the output, and a function that writes to the output.
    Call(Value, fn(&Given, &mut Blob) -> Result<()>),
}

impl Ours {
    pub fn start(self, given: &Given) -> Result<Blob> {
        match self {
            Ours::Value(value) | Ours::Call(value, _) => {
                let value = value(given);
                let mut out = Blob::empty(value.shape()?, value.dtype()?)?;
                assign(&mut out, value).map(|()| out)
            }
            Ours::Blob(make) => make(given),
        }
    }

    pub fn reads_output(self) -> bool {
        matches!(self, Ours::Call(..))
    }

    pub fn run(self, given: &Given, out: &mut Blob) -> Result<()> {
        match self {
            Ours::Value(value) => assign(out, value(given)),
            Ours::Blob(make) => make(given).map(|blob| *out = blob),
            Ours::Call(_, call) => call(given, out),
        }
    }
}

pub struct Operation {
    /// The first word is the name of a public function or, with a leading dot, of a method of `Expr`.
    pub name: &'static str,
    pub dtypes: &'static [DType],
    pub operands: Vec<Operand>,
    pub geometry: Geometry,
    /// The operation's memory or work, relative to the size of its first operand. Cases that are not tiny shrink by
    /// this factor.
    pub growth: f64,
    pub ours: Ours,
    twins: [&'static str; 2],
    is_element_wise: bool,
}

/// The dtypes and the operands that several operations share.
struct Family(&'static [DType], &'static [Operand]);

impl Family {
    fn value(&self, name: &'static str, value: Value, twins: [&'static str; 2]) -> Operation {
        self.with(name, Ours::Value(value), twins)
    }

    /// Like `value`, for an element-wise operation whose operands broadcast.
    fn map(&self, name: &'static str, value: Value, twins: [&'static str; 2]) -> Operation {
        Operation { is_element_wise: true, ..self.value(name, value, twins) }
    }

    fn blob(
        &self,
        name: &'static str,
        make: fn(&Given) -> Result<Blob>,
        twins: [&'static str; 2],
    ) -> Operation {
        self.with(name, Ours::Blob(make), twins)
    }

    fn call(
        &self,
        name: &'static str,
        start: Value,
        call: fn(&Given, &mut Blob) -> Result<()>,
        twins: [&'static str; 2],
    ) -> Operation {
        self.with(name, Ours::Call(start, call), twins)
    }

    fn with(&self, name: &'static str, ours: Ours, twins: [&'static str; 2]) -> Operation {
        let (dtypes, operands, geometry) = (self.0, self.1.to_vec(), Geometry::Array(1, 3));
        Operation {
            name,
            dtypes,
            operands,
            geometry,
            growth: 1.0,
            ours,
            twins,
            is_element_wise: false,
        }
    }
}

impl Operation {
    fn on(self, geometry: Geometry) -> Operation {
        Operation { geometry, ..self }
    }

    fn rank(self, rank: usize) -> Operation {
        self.on(Geometry::Array(rank, rank))
    }

    fn grows(self, growth: f64) -> Operation {
        Operation { growth, ..self }
    }

    pub fn broadcasts(&self) -> bool {
        self.is_element_wise && self.operands.len() > 1
    }

    pub fn takes_an_axis(&self) -> bool {
        self.twins.iter().any(|twin| twin.contains("axis"))
    }

    pub fn twin(&self, library: Library) -> Option<String> {
        let (twin, module) = (self.twins[library as usize], ["np", "torch"][library as usize]);
        let operands: String = self.operands.iter().map(|it| format!("{}, ", it.name)).collect();
        match twin {
            "" => None,
            _ if twin.contains(['(', '[', '.']) => Some(twin.into()),
            _ => Some(format!("{module}.{twin}({operands}out=out)")),
        }
    }
}
