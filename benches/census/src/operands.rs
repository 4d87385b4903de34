//! Generates the input arrays of a case.

use blobmath::{Blob, DType, Expr, Order, Result, View, current, sample_integers, sample_uniform};

use crate::case::{Case, Data, Layout};

#[derive(Clone, Copy)]
pub enum Content {
    /// The case's kind of data. Floats lie between these bounds.
    Data(f64, f64),
    /// Random values between these bounds, in the case's dtype.
    Between(f64, f64),
    Ascending,
    Mask,
    /// Integers below the bound that the function returns. They are sorted or constant if the case's data is.
    Indices(fn(&Case) -> usize),
    AscendingIndices(fn(&Case) -> usize),
}

#[derive(Clone, Copy)]
pub struct Operand {
    pub name: &'static str,
    pub shape: fn(&Case) -> Vec<usize>,
    pub content: Content,
}

/// An operand's storage, and the layout in which the operation views it.
pub struct Stored {
    pub name: &'static str,
    pub blob: Blob,
    layout: Layout,
}

impl Stored {
    pub fn all(case: &Case) -> Result<Vec<Stored>> {
        current::seed(case.seed)?;
        let operands = case.operation.operands.iter().enumerate();
        operands.map(|(position, operand)| Stored::new(case, operand, position)).collect()
    }

    /// In half of the cases, a transposed or stepped layout applies only to the first operand.
    fn new(case: &Case, operand: &Operand, position: usize) -> Result<Stored> {
        let mut shape = (operand.shape)(case);
        let (rank, is_chosen) = (shape.len(), position == 0 || case.seed.is_multiple_of(2));
        let layout = match case.layout {
            Layout::Transposed if is_chosen && rank > 1 => Layout::Transposed,
            Layout::Stepped(axis) if is_chosen => Layout::Stepped(axis.min(rank - 1)),
            Layout::Broadcast(axis) if position == 1 => Layout::Broadcast(axis),
            _ => Layout::Dense,
        };
        match layout {
            Layout::Transposed => shape.swap(rank - 2, rank - 1),
            Layout::Stepped(axis) => shape[axis] *= 2,
            Layout::Broadcast(axis) => shape[axis] = 1,
            Layout::Dense | Layout::Short => {}
        }
        Ok(Stored { name: operand.name, blob: fill(case, operand.content, &shape)?, layout })
    }

    fn view(&self) -> Result<View<'_>> {
        match self.layout {
            Layout::Transposed => self.blob.view().swap_axes(-1, -2),
            Layout::Stepped(axis) => self.blob.view().step(axis as isize, 2),
            _ => Ok(self.blob.view()),
        }
    }

    /// Returns the Python expression that takes the same view of the array `stored`.
    pub fn python_view(&self) -> String {
        match self.layout {
            Layout::Transposed => "stored.swapaxes(-1, -2)".into(),
            Layout::Stepped(axis) => format!("stored[{}::2]", ":, ".repeat(axis)),
            _ => "stored".into(),
        }
    }

    pub fn bytes_read(&self) -> usize {
        let step = if let Layout::Stepped(_) = self.layout { 2 } else { 1 };
        self.blob.len() / step * self.blob.dtype().size()
    }
}

fn fill(case: &Case, content: Content, shape: &[usize]) -> Result<Blob> {
    let (dtype, data) = (case.dtype, case.data);
    let (values, data) = match content {
        Content::Data(low, high) if dtype.is_float() => {
            let unit = if data == Data::Subnormal {
                least_normal(dtype) / low.abs().max(high)
            } else {
                1.0
            };
            (between([low * unit, high * unit], dtype, shape)?, data)
        }
        Content::Data(..) => (between(whole_range(dtype), dtype, shape)?, data),
        Content::Between(low, high) => (between([low, high], dtype, shape)?, Data::Random),
        Content::Ascending => (between(whole_range(dtype), dtype, shape)?, Data::Sorted),
        Content::Mask => (between([0.0, 2.0], DType::Bool, shape)?, Data::Random),
        Content::Indices(count) => (between([0.0, count(case) as f64], DType::I64, shape)?, data),
        Content::AscendingIndices(count) => {
            (between([0.0, count(case) as f64], DType::I64, shape)?, Data::Sorted)
        }
    };
    match data {
        Data::Sorted => values.flatten(0).sort(0, Order::Ascending).reshape(shape).eval(),
        Data::Constant => values.flatten(0).index(0, 0).broadcast(shape).eval(),
        Data::Random | Data::Subnormal => Ok(values),
    }
}

fn between([low, high]: [f64; 2], dtype: DType, shape: &[usize]) -> Result<Blob> {
    let mut blob = Blob::empty(shape, if dtype == DType::Bool { DType::U8 } else { dtype })?;
    match dtype.is_float() {
        true => sample_uniform(low, high, &mut blob)?,
        false => sample_integers(low.ceil() as i128, high as i128, &mut blob)?,
    }
    if dtype == DType::Bool { blob.cast(dtype).eval() } else { Ok(blob) }
}

fn least_normal(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => half::f16::MIN_POSITIVE.into(),
        DType::F64 => f64::MIN_POSITIVE,
        _ => f32::MIN_POSITIVE.into(),
    }
}

fn whole_range(dtype: DType) -> [f64; 2] {
    let count = 2f64.powi(8 * dtype.size().min(4) as i32);
    match dtype {
        DType::Bool => [0.0, 2.0],
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => [0.0, count],
        _ if dtype.is_float() => [-3.0, 3.0],
        _ => [-count / 2.0, count / 2.0],
    }
}

/// The arguments of an operation.
pub struct Given<'a> {
    pub views: Vec<View<'a>>,
    pub dtype: DType,
    pub dims: &'a [usize],
    pub axis: isize,
    pub n: usize,
    pub k: usize,
}

impl<'a> Given<'a> {
    pub fn new(case: &'a Case, stored: &'a [Stored]) -> Result<Given<'a>> {
        let (views, axis) =
            (stored.iter().map(Stored::view).collect::<Result<_>>()?, case.axis as isize);
        Ok(Given { views, dtype: case.dtype, dims: &case.dims, axis, n: case.n(), k: case.k })
    }

    /// The first operand.
    pub fn x(&self) -> Expr<'_> {
        Expr::from(&self.views[0])
    }

    /// The second operand.
    pub fn y(&self) -> Expr<'_> {
        Expr::from(&self.views[1])
    }

    /// The third operand.
    pub fn z(&self) -> Expr<'_> {
        Expr::from(&self.views[2])
    }
}
