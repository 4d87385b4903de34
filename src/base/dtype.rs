//! [`DType`], the element type of an array, with its names and checks.

use std::{fmt, str::FromStr};

use super::{Convert, Error, Result, Scalar, ensure, error, with_element};

/// The type of a blob's elements, like `torch.dtype`.
///
/// It prints as the name of the Rust type. Parsing also accepts NumPy's and PyTorch's names.
///
/// ```
/// # use blobmath::DType;
/// assert_eq!("torch.bfloat16".parse::<DType>()?.to_string(), "bf16");
/// # Ok::<(), blobmath::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant is the Rust type of the same name")]
pub enum DType {
    Bool,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F16,
    BF16,
    F32,
    F64,
}

use DType::*;

impl DType {
    /// The bytes of the value 1 in this dtype, placed at the start of a 64-bit word.
    pub(crate) fn bits_of_one(self) -> u64 {
        let mut word = [0; 8];
        with_element!(self, T => {
            word[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&T::from_scalar(Scalar::Int(1))))
        });
        u64::from_ne_bytes(word)
    }

    /// All dtypes, in the order of their discriminants.
    pub(crate) const ALL: [DType; 13] =
        [Bool, U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16, F32, F64];

    /// The size of one element in bytes, like NumPy's `itemsize`.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(DType::BF16.size(), 2);
    /// ```
    #[inline]
    pub fn size(self) -> usize {
        with_element!(self, T => size_of::<T>())
    }

    /// Whether this is `F16`, `BF16`, `F32` or `F64`.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert!(DType::F16.is_float() && !DType::I64.is_float());
    /// ```
    #[inline]
    pub fn is_float(self) -> bool {
        matches!(self, F16 | BF16 | F32 | F64)
    }

    /// The dtype that arithmetic on this dtype runs in: `F32` for the 16-bit floats, and otherwise the dtype itself.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(DType::BF16.compute(), DType::F32);
    /// ```
    #[inline]
    pub fn compute(self) -> DType {
        if matches!(self, F16 | BF16) { F32 } else { self }
    }

    /// The size of `len` elements in bytes.
    #[inline]
    pub(crate) fn size_of(self, len: usize) -> Result<usize> {
        let bytes = len.checked_mul(self.size()).filter(|&bytes| bytes <= isize::MAX as usize);
        bytes.ok_or_else(|| error!(Shape, "the size of {len} elements of {self} overflows"))
    }

    pub(crate) fn is_integer(self) -> bool {
        self != Bool && !self.is_float()
    }

    pub(crate) fn is_unsigned(self) -> bool {
        matches!(self, U8 | U16 | U32 | U64)
    }

    /// Floats are unchanged. Any other dtype gives the 64-bit integer type that holds all its values.
    pub(crate) fn widest(self) -> DType {
        match self {
            _ if self.is_float() => self,
            _ if self.is_unsigned() => U64,
            _ => I64,
        }
    }

    /// Turns untrusted bytes into valid elements: a `bool` may only be 0 or 1.
    pub(crate) fn make_valid(self, bytes: &mut [u8]) {
        if self == Bool {
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
    }

    #[inline]
    pub(crate) fn require_float(self, name: &str) -> Result<()> {
        ensure!(self.is_float(), DType, "{name} is {self}, but must be a float: use `cast`");
        Ok(())
    }

    /// Checks that two named operands share a dtype.
    #[inline]
    pub(crate) fn require_same(
        (a, first): (&str, DType),
        (b, second): (&str, DType),
    ) -> Result<()> {
        ensure!(
            first == second,
            DType,
            "{a} is {first} and {b} is {second}, but they must have one dtype: use `cast`"
        );
        Ok(())
    }

    /// Checks that the output of a matrix product has either the input's dtype or the dtype that the product
    /// accumulates in.
    pub(crate) fn require_accumulator(input: (&str, DType), output: (&str, DType)) -> Result<()> {
        if output.1 == input.1.compute() { Ok(()) } else { DType::require_same(input, output) }
    }

    /// Our name first, then NumPy's and PyTorch's.
    fn names(self) -> &'static [&'static str] {
        match self {
            Bool => &["bool", "bool_"],
            U8 => &["u8", "uint8", "ubyte"],
            I8 => &["i8", "int8", "byte"],
            U16 => &["u16", "uint16", "ushort"],
            I16 => &["i16", "int16", "short"],
            U32 => &["u32", "uint32", "uintc"],
            I32 => &["i32", "int32", "intc"],
            U64 => &["u64", "uint64", "ulonglong"],
            I64 => &["i64", "int64", "long", "longlong"],
            F16 => &["f16", "float16", "half"],
            BF16 => &["bf16", "bfloat16"],
            F32 => &["f32", "float32", "single"],
            F64 => &["f64", "float64", "double"],
        }
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let name = match lower.split_once('.') {
            // The two libraries give these names different widths, so they need the prefix.
            Some(("torch", "float")) => "f32",
            Some(("torch", "int")) => "i32",
            Some(("torch" | "numpy" | "np", name)) => name,
            _ => &lower,
        };
        ensure!(
            !matches!(name, "float" | "int"),
            Argument,
            "dtype: {text:?} has 64 bits in NumPy and 32 in PyTorch: say {name}32 or {name}64"
        );
        DType::ALL.into_iter().find(|dtype| dtype.names().contains(&name)).ok_or_else(|| {
            let known = DType::ALL.map(|dtype| dtype.names()[0]).join(", ");
            error!(Argument, "dtype: {text:?} is not one of {known}")
        })
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.names()[0])
    }
}
