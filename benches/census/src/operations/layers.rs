//! Matrix products and neural network layers.

use blobmath::{
    Attend, Loss, Pairs, Pool, Resize, Slide, batch_gemm, cross_entropy, cross_entropy_loss, dot,
    einsum, gemm, gemv, mm_dot, mv_dot, outer_product, softmax, softmax_grad, softmax_rows,
};

use super::*;
use crate::case::Geometry::{Images, Product, Products};

/// Returns the shape of a matmul operand: the batch axes, then the two of `[m, k, n]` that `axes` selects.
fn operand_shape(case: &Case, axes: [usize; 2]) -> Vec<usize> {
    let (batch, sizes) = case.dims.split_at(case.dims.len() - 3);
    batch.iter().copied().chain(axes.map(|axis| sizes[axis])).collect()
}

#[rustfmt::skip]
pub fn all() -> Vec<Operation> {
    const ROW: Operand = shaped("y", |case| vec![case.dims[1]]);
    const COLUMN: Operand = shaped("x", |case| vec![case.dims[0]]);
    const LABELS: Operand = Operand { name: "i", content: Content::Indices(|case| case.dims[1]), ..COLUMN };
    const WEIGHTS: Operand = Operand { name: "y", shape: |case| vec![case.dims[1].min(32), case.dims[1], 3, 3], content: Content::Between(-0.1, 0.1) };
    const BACK: Operand = Operand { shape: |case| vec![case.dims[1], case.dims[1].min(16), 2, 2], ..WEIGHTS };
    const HEADS: Operand = shaped("x", |case| vec![case.dims[0], case.dims[1], case.dims[2], case.dims[3] / 2 * 2]);
    const ANGLES: Operand = shaped("y", |case| vec![case.dims[2], case.dims[3] / 2]);
    const CHANCES: Operand = whole("y", Content::Between(0.0, 1.0));
    let matrices = Family(FLOATS, const { &[shaped("x", |case| operand_shape(case, [0, 1])), shaped("y", |case| operand_shape(case, [1, 2]))] });
    let (float, floats, classes) = (Family(FLOATS, &[X]), Family(FLOATS, &[X, Y]), Family(FLOATS, &[X, LABELS]));
    let (matrix, product) = (Family(FLOATS, &[X, ROW]), |g: &Given, out: &mut Blob| batch_gemm(1, 0, &g.views[0], &g.views[1], out));
    const SOFTMAX: &str = "(e := np.exp(x - x.max(axis, keepdims=True))) / e.sum(axis, keepdims=True)";
    const PROBABILITIES: &str = "out.copy_(x).scatter_add_(1, i[:, None], x.new_full((1, 1), -1).expand(len(i), 1))";
    vec![
        matrices.value("dot", |g| dot(g.x(), g.y()), ["matmul"; 2]).on(Product),
        matrices.value(".matmul", |g| g.x().matmul(g.y()), ["matmul"; 2]).on(Products),
        Family(&[DType::I8], matrices.1).value(".int_matmul", |g| g.x().int_matmul(g.y()), ["np.matmul(x, y, dtype=np.int32)", ""]).on(Products),
        matrices.value("einsum", |g| einsum("bij,bjk->bki", [g.x(), g.y()]), ["np.einsum('bij,bjk->bki', x, y, optimize=x.size > 999)", "torch.einsum('bij,bjk->bki', x, y)"]).on(Products),
        matrices.call("gemm", |g| dot(g.x(), g.y()), |g, out| gemm(1, 1, &g.views[0], &g.views[1], out), ["np.add(out, x @ y, out=out)", "out.addmm_(x, y)"]).on(Product),
        matrices.call("mm_dot", |g| dot(g.x(), g.y()), |g, out| mm_dot(&g.views[0], &g.views[1], out), ["matmul", "mm"]).on(Product),
        matrices.call("batch_gemm", |g| dot(g.x(), g.y()), product, ["matmul", "bmm"]).on(Products),
        Family(FLOATS, const { &[shaped("x", |case| vec![case.dims[0] / 16 + 1, case.k, case.k]), shaped("y", |case| vec![case.dims[0] / 16 + 1, case.k, case.k])] })
            .call("batch_gemm of tiny matrices", |g| g.x(), product, ["matmul", "bmm"]).rank(1).grows(2.0),
        matrix.call("gemv", |g| g.x().sum(1), |g, out| gemv(1, 1, &g.views[0], &g.views[1], out), ["np.add(out, x @ y, out=out)", "out.addmv_(x, y)"]).rank(2),
        matrix.call("mv_dot", |g| g.x().sum(1), |g, out| mv_dot(&g.views[0], &g.views[1], out), ["matmul", "mv"]).rank(2),
        Family(FLOATS, &[COLUMN, ROW]).call("outer_product", |g| g.x().unsqueeze(1) * g.y(), |g, out| outer_product(&g.views[0], &g.views[1], out), ["outer"; 2]).rank(2),
        float.value(".softmax", |g| g.x().softmax(g.axis), [SOFTMAX, "torch.softmax(x, axis, out=out)"]),
        Family(FLOATS, &[X, MASK]).map(".softmax with a mask", |g| g.x().masked_fill(g.y(), f64::NEG_INFINITY).softmax(-1), ["", "x.masked_fill(m, -torch.inf).softmax(-1)"]),
        float.value(".log_softmax", |g| g.x().log_softmax(g.axis), ["", "torch.log_softmax(x, axis, out=out)"]),
        float.call("softmax", |g| g.x(), |g, out| softmax(g.axis, &g.views[0], out), [SOFTMAX, "torch.softmax(x, axis, out=out)"]),
        float.call("softmax_rows", |g| g.x(), |g, out| softmax_rows(g.dims[0], &g.views[0], out), ["", "torch.softmax(x, 1, out=out)"]).rank(2),
        float.value(".layer_norm", |g| g.x().layer_norm(1e-5), ["", "F.layer_norm(x, shape[-1:])"]),
        float.value(".rms_norm", |g| g.x().rms_norm(1e-5), ["", "F.rms_norm(x, shape[-1:], eps=1e-5)"]),
        float.value(".batch_norm", |g| g.x().batch_norm(1e-5), ["", "F.batch_norm(x, None, None, training=True)"]).on(Geometry::Array(2, 4)),
        float.value(".group_norm", |g| g.x().group_norm(2 - g.dims[1] % 2, 1e-5), ["", "F.group_norm(x, 2 - shape[1] % 2)"]).on(Geometry::Array(3, 4)),
        classes.value(".cross_entropy", |g| g.x().cross_entropy(1, g.y()), ["", "F.cross_entropy(x, i)"]).rank(2),
        classes.blob("cross_entropy_loss", |g| cross_entropy_loss(Loss::default(), &g.views[0], &g.views[1]), ["", "F.cross_entropy(x, i)"]).rank(2),
        classes.call("cross_entropy", |g| g.x(), |g, out| cross_entropy(Loss::default(), &g.views[0], &g.views[1], out).map(drop), [
            "", "torch.autograd.grad(F.cross_entropy(w := x.detach().requires_grad_(), i), w)[0]"]).rank(2),
        classes.value(".softmax_grad", |g| g.x().softmax_grad(Loss::default(), g.y()), ["", PROBABILITIES]).rank(2),
        classes.call("softmax_grad", |g| g.x(), |g, out| softmax_grad(Loss::default(), &g.views[0], &g.views[1], out), ["", PROBABILITIES]).rank(2),
        Family(FLOATS, &[X, CHANCES]).value(".binary_cross_entropy_with_logits", |g| g.x().binary_cross_entropy_with_logits(g.y()), ["", "F.binary_cross_entropy_with_logits(x, y)"]),
        floats.value(".squared_error", |g| g.x().squared_error(g.y()), ["np.square(x - y).mean()", "F.mse_loss(x, y)"]),
        floats.value(".huber_error", |g| g.x().huber_error(g.y(), 1.0), ["", "F.huber_loss(x, y)"]),
        floats.value(".grad of softmax", |g| { let x = g.x(); (x.clone().softmax(g.axis) * g.y()).sum(..).grad(x) }, [
            "", "torch.autograd.grad((w := x.detach().requires_grad_()).softmax(axis), w, y)[0]"]),
        floats.value(".grad of layer_norm", |g| { let x = g.x(); (x.clone().layer_norm(1e-5) * g.y()).sum(..).grad(x) }, [
            "", "torch.autograd.grad(F.layer_norm(w := x.detach().requires_grad_(), shape[-1:]), w, y)[0]"]),
        float.value(".recompute", |g| g.x().recompute(Expr::tanh), ["tanh"; 2]),
        float.value(".with_grad", |g| g.x().round().with_grad([g.x()], |dy| [dy]), ["rint", "round"]),
        Family(FLOATS, &[X, WEIGHTS]).value(".conv", |g| g.x().conv(g.y(), Slide::new().padding(1)), ["", "F.conv2d(x, y, padding=1)"]).on(Images).grows(2.0),
        Family(&[DType::I8], const { &[X, Operand { content: X.content, ..WEIGHTS }] }).value(".int_conv", |g| g.x().int_conv(g.y(), 0, Slide::new().padding(1)), ["", "F.conv2d(x.double(), y.double(), padding=1).int()"]).on(Images).grows(2.0),
        Family(FLOATS, &[X, BACK]).value(".conv_transpose", |g| g.x().conv_transpose(g.y(), Slide::new().stride(2)), ["", "F.conv_transpose2d(x, y, stride=2)"]).on(Images).grows(2.0),
        float.value(".max_pool", |g| g.x().max_pool(Pool::new([2, 2])), ["", "F.max_pool2d(x, 2)"]).rank(4),
        float.value(".avg_pool", |g| g.x().avg_pool(Pool::new([2, 2])), ["", "F.avg_pool2d(x, 2)"]).rank(4),
        float.value(".adaptive_max_pool", |g| g.x().adaptive_max_pool([2, 2]), ["", "F.adaptive_max_pool2d(x, 2)"]).rank(4),
        float.value(".adaptive_avg_pool", |g| g.x().adaptive_avg_pool([2, 2]), ["", "F.adaptive_avg_pool2d(x, 2)"]).rank(4),
        float.value(".interpolate", |g| g.x().interpolate([2 * g.dims[2], 2 * g.dims[3]], Resize::Nearest), ["x.repeat(2, 3).repeat(2, 2)", "F.interpolate(x, scale_factor=2)"]).rank(4).grows(4.0),
        float.value(".interpolate bilinearly", |g| g.x().interpolate([2 * g.dims[2], 2 * g.dims[3]], Resize::Bilinear), ["", "F.interpolate(x, scale_factor=2, mode='bilinear')"]).rank(4).grows(4.0),
        Family(FLOATS, const { &[X, Y, whole("z", X.content)] }).value(".attention", |g| g.x().attention(g.y(), g.z(), Attend::new().causal()), [
            "", "F.scaled_dot_product_attention(x, y, z, is_causal=True)"]).on(Images).grows(2.0),
        Family(FLOATS, &[HEADS, ANGLES]).value(".rotary", |g| g.x().rotary(Pairs::Halves, g.y()), [
            "", "torch.cat(((h := x.chunk(2, -1))[0] * (c := y.cos()) - h[1] * (s := y.sin()), h[1] * c + h[0] * s), -1, out=out)"]).rank(4),
    ]
}
