//! Functions, statistics, losses and image operations that are composed of others.

use blobmath::{
    Pad, Reducer, Resize, Slide, Transcripts, linspace, sample_with_replacement,
    sample_without_replacement,
};

use super::*;
use crate::case::Geometry::Images;

#[rustfmt::skip]
pub fn all() -> Vec<Operation> {
    const COLUMN: Operand = shaped("y", |case| vec![case.dims[0]]);
    const ROWS: Operand = Operand { name: "i", content: Content::Indices(|case| case.dims[0]), ..COLUMN };
    const COLUMNS: Operand = Operand { name: "j", content: Content::Indices(|case| case.dims[1]), ..COLUMN };
    const BAGS: Operand = Operand { name: "j", shape: |case| vec![case.dims[0].div_ceil(4)], content: Content::AscendingIndices(|case| case.dims[0]) };
    const GRID: Operand = Operand { name: "y", shape: |case| vec![case.dims[0], case.dims[2], case.dims[3], 2], content: Content::Between(-1.1, 1.1) };
    const WEIGHTS: Operand = Operand { name: "y", shape: |case| vec![case.dims[1].min(16), case.dims[1], 3, 3, 3], content: Content::Between(-0.1, 0.1) };
    const TRANSCRIPTS: Operand = Operand { name: "i", shape: |case| vec![case.dims[1], case.dims[0].min(64) / 3 + 1], content: Content::Indices(|case| case.dims[2] - 1) };
    let (float, floats, number) = (Family(FLOATS, &[X]), Family(FLOATS, &[X, Y]), Family(NUMBERS, &[X]));
    let (any, positive, pairs) = (Family(ANY, &[X]), Family(FLOATS, &[POSITIVE]), Family(NUMBERS, &[X, ROWS, COLUMNS]));
    vec![
        float.map(".leaky_relu", |g| g.x().leaky_relu(0.01), ["", "F.leaky_relu(x)"]),
        float.map(".elu", |g| g.x().elu(1.0), ["", "F.elu(x)"]),
        Family(FLOATS, const { &[X, shaped("y", |case| vec![case.dims[1]])] }).value(".prelu", |g| g.x().prelu(g.y()), ["", "F.prelu(x, y)"]).on(Geometry::Array(2, 4)),
        float.map(".hardsigmoid", |g| g.x().hardsigmoid(), ["", "F.hardsigmoid(x)"]),
        float.map(".hardswish", |g| g.x().hardswish(), ["", "F.hardswish(x)"]),
        float.map(".mish", |g| g.x().mish(), ["", "F.mish(x)"]),
        float.map(".nan_to_num", |g| g.x().nan_to_num(0.0, None, None), ["np.nan_to_num(x)", "nan_to_num"]),
        floats.map(".isclose", |g| g.x().isclose(g.y(), 1e-5, 1e-8), ["np.isclose(x, y)", "x.isclose(y)"]),
        Family(FLOATS, &[X, DIVISOR]).map(".xlogy", |g| g.x().xlogy(g.y()), ["", "xlogy"]),
        float.map(".erfc", |g| g.x().erfc(), ["", "erfc"]),
        Family(FLOATS, const { &[whole("x", Content::Data(-0.99, 0.99))] }).map(".erfinv", |g| g.x().erfinv(), ["", "erfinv"]),
        positive.map(".lgamma", |g| g.x().lgamma(), ["", "lgamma"]),
        positive.map(".digamma", |g| g.x().digamma(), ["", "digamma"]),
        float.value(".logcumsumexp", |g| g.x().logcumsumexp(g.axis), ["np.logaddexp.accumulate(x, axis, out=out)", "torch.logcumsumexp(x, axis, out=out)"]),
        number.value(".median", |g| g.x().median(g.axis), ["np.quantile(x, 0.5, axis, method='lower')", "x.median(axis)[0]"]).grows(2.0),
        float.value(".quantile", |g| g.x().quantile(g.axis, 0.3), ["np.quantile(x, 0.3, axis)", "x.quantile(0.3, axis)"]).grows(2.0),
        float.value(".histogram", |g| g.x().histogram(linspace(-4.0, 4.0, 33).cast(g.dtype)), ["np.histogram(x, 32, (-4, 4))[0]", "x.histogram(32, range=(-4, 4))[0]"]).grows(8.0),
        Family(&[I64], const { &[whole("i", Content::Indices(|case| 10 * case.k))] }).blob(".bincount", |g| g.x().bincount(0)?.eval(), ["np.bincount(i)", "i.bincount()"]).rank(1),
        Family(FLOATS, const { &[shaped("x", |case| vec![case.k + 1, case.dims[0] / case.k + 2])] }).value(".cov", |g| g.x().cov(1), ["np.cov(x)", "x.cov()"]).rank(1),
        any.value(".diag", |g| g.x().diag(0), ["np.diag(x)", "x.diag()"]).rank(2),
        Family(ANY, const { &[shaped("x", |case| vec![case.dims[0] / case.k + 1, case.k])] }).value(".diag_embed", |g| g.x().diag_embed(0), ["", "x.diag_embed()"]).rank(1).grows(10.0),
        pairs.value(".take_at", |g| g.x().take_at([g.y(), g.z()]), ["x[i, j]", "x[i, j]"]).rank(2),
        pairs.value(".scatter_at", |g| g.x().scatter_at([g.y(), g.z()], 1), ["", "x.index_put((i, j), x.new_ones(()))"]).rank(2),
        pairs.value(".scatter_add_at", |g| g.x().scatter_add_at([g.y(), g.z()], 1), ["", "x.index_put((i, j), x.new_ones(()), True)"]).rank(2),
        Family(ANY, &[X, MASK, Y]).value(".masked_scatter", |g| g.x().masked_scatter(g.y(), g.z()), ["", "x.masked_scatter(m, y)"]).grows(8.0),
        Family(FLOATS, &[X, ROWS, Y]).value(".scatter_reduce", |g| g.x().scatter_reduce(0, g.y().unsqueeze(1), g.z(), Reducer::Mean, true), ["", "x.index_reduce(0, i, y, 'mean')"]).rank(2),
        Family(FLOATS, &[X, ROWS, BAGS]).value(".embedding_bag", |g| g.x().embedding_bag(g.y(), g.z() - g.z().index(0, 0), Reducer::Mean), ["", "F.embedding_bag(i, x, j - j[0])"]).rank(2),
        Family(FLOATS, &[X, COLUMNS]).value(".nll_loss", |g| g.x().nll_loss(1, g.y()), ["", "F.nll_loss(x, j)"]).rank(2),
        Family(FLOATS, const { &[X, whole("y", Content::Between(0.0, 1.0))] }).value(".kl_div", |g| g.x().kl_div(g.y()), ["", "F.kl_div(x, y)"]),
        Family(FLOATS, &[X, TRANSCRIPTS]).value(".ctc_loss", ctc_loss, ["", "F.ctc_loss(x.log_softmax(2), i + 1, shape[:1] * shape[1], i.shape[1:] * shape[1], zero_infinity=True)"]).rank(3).grows(64.0),
        float.call("sample_with_replacement", |g| g.x().top_k(1, 2)[1].clone(), |g, out| sample_with_replacement(&g.views[0], out), ["", "x.softmax(1).multinomial(2, True)"]).rank(2).grows(4.0),
        float.call("sample_without_replacement", |g| g.x().top_k(1, 2)[1].clone(), |g, out| sample_without_replacement(&g.views[0], out), ["", "x.softmax(1).multinomial(2)"]).rank(2).grows(4.0),
        any.value(".windows", |g| g.x().windows(g.axis, g.k, g.k.div_ceil(2)), ["", "out.copy_(x.unfold(axis, k, (k + 1) // 2))"]).grows(2.0),
        float.value(".unfold", |g| g.x().unfold([3, 3], Slide::new().padding(1)), ["", "F.unfold(x, 3, padding=1)"]).rank(4).grows(9.0),
        Family(FLOATS, const { &[shaped("x", |case| vec![case.dims[0], 9 * case.dims[1], case.dims[2] * case.dims[3]])] }).value(".fold", |g| g.x().fold(&g.dims[2..], [3, 3], Slide::new().padding(1)), ["", "F.fold(x, shape[2:], 3, padding=1)"]).rank(4).grows(9.0),
        Family(ANY, const { &[shaped("x", |case| vec![4 * case.dims[0], case.dims[1], case.dims[2]])] }).value(".pixel_shuffle", |g| g.x().pixel_shuffle(2), ["", "F.pixel_shuffle(x, 2)"]).rank(3).grows(4.0),
        Family(ANY, const { &[shaped("x", |case| vec![case.dims[0], 2 * case.dims[1], 2 * case.dims[2]])] }).value(".pixel_unshuffle", |g| g.x().pixel_unshuffle(2), ["", "F.pixel_unshuffle(x, 2)"]).rank(3).grows(4.0),
        float.value(".max_pool_with_indices", |g| g.x().max_pool_with_indices([2, 2])[1].clone(), ["", "F.max_pool2d(x, 2, return_indices=True)[1]"]).rank(4).grows(2.0),
        float.value(".adaptive_max_pool_with_indices", |g| g.x().adaptive_max_pool_with_indices([2, 2])[1].clone(), ["", "F.adaptive_max_pool2d(x, 2, True)[1]"]).rank(4).grows(2.0),
        float.value(".interpolate_by bicubically", |g| g.x().interpolate_by(1.5, Resize::Bicubic), ["", "F.interpolate(x, scale_factor=1.5, mode='bicubic')"]).rank(4).grows(9.0),
        float.value(".interpolate with antialiasing", |g| g.x().interpolate([g.dims[2].div_ceil(3), g.dims[3].div_ceil(3)], Resize::BilinearAntialias), ["", "F.interpolate(x, [(it + 2) // 3 for it in x.shape[2:]], mode='bilinear', antialias=True)"]).rank(4).grows(2.0),
        Family(FLOATS, &[X, GRID]).value(".grid_sample", |g| g.x().grid_sample(g.y(), Resize::Bilinear, Pad::Constant(0.0)), ["", "F.grid_sample(x, y, align_corners=False)"]).rank(4).grows(8.0),
        Family(FLOATS, &[X, WEIGHTS]).value(".conv of a volume", |g| g.x().swap_axes(0, 1).unsqueeze(0).conv(g.y(), Slide::new().padding(1)), ["", "F.conv3d(x.transpose(0, 1)[None], y, padding=1)"]).on(Images).grows(4.0),
        float.value(".max_pool of a volume", |g| g.x().unsqueeze(0).max_pool([2, 2, 2]), ["", "F.max_pool3d(x[None], 2)"]).rank(4),
    ]
}

fn ctc_loss<'a>(given: &'a Given) -> Expr<'a> {
    let [lengths, counts] = [given.dims[0], given.views[1].shape()[1]]
        .map(|len| Expr::from(len).broadcast([given.dims[1]]));
    given.x().ctc_loss(lengths, Transcripts::new(given.y() + 1, counts).zero_infinity())
}
