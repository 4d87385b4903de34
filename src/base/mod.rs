//! The basic types that all other modules share: errors, dtypes, shapes, layouts, encodings and options.

mod axes;
pub(crate) mod blocks;
pub(crate) mod codes;
pub(crate) mod cores;
mod dtype;
mod element;
mod encoding;
mod error;
#[cfg(any(feature = "io", feature = "onnx"))]
pub(crate) mod file;
mod layout;
mod layout_ref;
mod lock;
mod options;
mod positions;
mod precision;
mod relayout;
mod scalar;
mod selection;
mod shape;
mod window;

pub(crate) use axes::AxisSet;
pub use axes::{Axes, keepdims};
pub use dtype::DType;
pub use element::Element;
pub(crate) use element::{Convert, with_element};
pub use encoding::Encoding;
pub(crate) use encoding::{GROUP, LEAST_PEAK, MIN_LOW_PRECISION_DEPTH, PANEL};
pub use error::{Error, ErrorKind, Result};
pub(crate) use error::{ensure, error};
pub(crate) use layout::Layout;
pub(crate) use layout_ref::LayoutRef;
pub(crate) use lock::lock;
pub use options::{Bounds, Combine, Loss, Order, Reducer, Resize, Side};
pub(crate) use positions::{sort_positions, sort_positions_by_key};
pub use precision::Precision;
pub(crate) use relayout::Relayout;
pub use scalar::Scalar;
pub use selection::INFER;
pub(crate) use shape::MAX_RANK;
pub use shape::Shape;
pub(crate) use shape::{Dims, rank_too_high};
pub use window::{Convolution, Pairs, Window};
pub(crate) use window::{MAX_WINDOW_VALUE, Track};
