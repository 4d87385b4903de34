//! Recognises static quantisation (the QDQ format), which puts a `DequantizeLinear` before each operand.

use super::{Fused, Patterns};
use crate::{
    DType,
    onnx::graph::{Attribute, Id, Node},
};

impl Patterns<'_> {
    /// Recognises a convolution of two dequantised tensors.
    pub(super) fn integer_conv(self, node: &Node) -> Option<Fused> {
        let (([x, x_scale, x_zero], x_axis), ([w, w_scale, w_zero], w_axis)) =
            (self.decoding(node.input(0)?)?, self.decoding(node.input(1)?)?);
        let inputs = vec![x, w, x_scale, w_scale, x_zero, w_zero, node.input(2)];
        (x_axis.is_none()
            && w_axis.unwrap_or(0) == 0
            && node.attributes.int("group").unwrap_or(1) == 1)
            .then(|| Fused("fused.QuantizedConv", inputs, node.attributes.0.clone()))
    }

    /// If `id` is dequantised from 8 bits, returns the codes, the scale and the zero point, and then the scale's axis.
    /// A scale of one element has no axis.
    fn decoding(self, id: Id) -> Option<([Option<Id>; 3], Option<i64>)> {
        let node = self
            .made_by(id, "DequantizeLinear")
            .filter(|it| it.attributes.0.iter().all(|it| it.0 == "axis"))?;
        let stored = |index| self.0.values[node.input(index)?].blob();
        let axis = (stored(1)?.len() > 1).then(|| node.attributes.int("axis").unwrap_or(1));
        matches!(stored(2)?.dtype(), DType::I8 | DType::U8)
            .then(|| ([0, 1, 2].map(|it| node.input(it)), axis))
    }

    /// Recognises a matmul of two dequantised tensors.
    pub(super) fn integer_product(self, node: &Node) -> Option<Fused> {
        let (([a, a_scale, a_zero], a_axis), ([b, b_scale, b_zero], b_axis)) =
            (self.decoding(node.input(0)?)?, self.decoding(node.input(1)?)?);
        let is_transposed = node.attributes.flag("transB", false);
        let is_plain = !node.attributes.flag("transA", false)
            && ["alpha", "beta"]
                .iter()
                .all(|it| node.attributes.float(it).is_none_or(|it| it == 1.0));
        let is_matrix = self.0.values[b?].blob().is_some_and(|it| it.shape().len() == 2);
        let scales_outputs =
            b_axis.is_none_or(|axis| is_matrix && axis.rem_euclid(2) == i64::from(!is_transposed));
        let (inputs, attributes) = (
            vec![a, b, a_scale, b_scale, a_zero, b_zero, node.input(2)],
            vec![("transB", Attribute::Int(is_transposed.into()))],
        );
        (is_plain && a_axis.is_none() && scales_outputs).then_some(Fused(
            "ms.MatMulIntegerToFloat",
            inputs,
            attributes,
        ))
    }
}
