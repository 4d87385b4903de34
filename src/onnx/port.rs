//! The inputs and outputs that a model declares.

use std::fmt;

use super::example;
use crate::{
    DType, Expr, Result,
    base::{ensure, error},
};

/// An input or an output of a [`Model`](super::Model). It prints as `images: f32 (batch,3,224,224)`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub(super) name: String,
    pub(super) dtype: Option<DType>,
    pub(super) shape: Option<Vec<Extent>>,
}

/// The declared length of an axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Extent {
    /// Always this length.
    Fixed(usize),
    /// Any length. The string is the axis's name, such as `batch`, and may be empty.
    Dynamic(String),
}

impl Port {
    /// The name that identifies this input or output in a run.
    ///
    #[doc = example!("assert_eq!(model.inputs()[0].name(), \"images\");")]
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The dtype, if the file declares one.
    ///
    #[doc = example!("assert_eq!(model.inputs()[0].dtype(), Some(DType::F32));")]
    pub fn dtype(&self) -> Option<DType> {
        self.dtype
    }

    /// The shape, if the file declares one.
    ///
    #[doc = example!("assert_eq!(model.outputs()[0].shape(), Some(&[Extent::Dynamic(\"batch\".into()), Extent::Fixed(10)][..]));")]
    pub fn shape(&self) -> Option<&[Extent]> {
        self.shape.as_deref()
    }

    /// Checks an input against its declaration.
    pub(super) fn accept<'a>(&self, input: Expr<'a>) -> Result<Expr<'a>> {
        let (name, shape, dtype) = (&self.name, input.shape()?, input.dtype()?);
        ensure!(
            self.dtype.is_none_or(|it| it == dtype),
            DType,
            "the input {name:?} is {dtype}, but the model takes {self}: use `cast`"
        );
        let fits =
            |(declared, &len): (&Extent, _)| !matches!(declared, &Extent::Fixed(it) if it != len);
        ensure!(
            self.shape()
                .is_none_or(|it| it.len() == shape.len() && it.iter().zip(shape.iter()).all(fits)),
            Shape,
            "the input {name:?} is {shape}, but the model takes {self}"
        );
        // Without the cast, a bare scalar would take the dtype of the other operand.
        Ok(if shape.is_empty() { input.cast(dtype) } else { input })
    }
}

/// Finds a port by name. `side` is "input" or "output", for the error message.
pub fn position(side: &str, ports: &[Port], name: &str) -> Result<usize> {
    ports.iter().position(|port| port.name == name).ok_or_else(|| {
        let names = Vec::from_iter(ports.iter().map(Port::name));
        error!(Argument, "the model has no {side} {name:?}, only {names:?}")
    })
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: ", self.name.escape_debug())?;
        self.dtype.map_or(Ok(()), |dtype| write!(f, "{dtype} "))?;
        match &self.shape {
            Some(shape) => {
                write!(f, "({})", Vec::from_iter(shape.iter().map(Extent::to_string)).join(","))
            }
            None => f.write_str("of any shape"),
        }
    }
}

impl fmt::Display for Extent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Extent::Fixed(len) => write!(f, "{len}"),
            Extent::Dynamic(name) if name.is_empty() => f.write_str("?"),
            Extent::Dynamic(name) => write!(f, "{}", name.escape_debug()),
        }
    }
}
