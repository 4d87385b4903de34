//! Reading and writing by index or by mask.

use blobmath::{Bounds::Check, add_take_grad, add_take_grad_sorted, index_fill, take};

use super::*;

#[rustfmt::skip]
pub fn all() -> Vec<Operation> {
    const PICKS: Operand = Operand { name: "i", shape: |case| vec![case.n()], content: Content::Indices(|case| case.n()) };
    const PLACES: Operand = whole("i", PICKS.content);
    const ROWS: Operand = Operand { name: "i", shape: |case| vec![case.dims[0]], content: Content::Indices(|case| case.dims[0]) };
    const ASCENDING: Operand = Operand { name: "j", content: Content::AscendingIndices(|case| case.dims[0]), ..ROWS };
    const COUNTS: Operand = Operand { content: Content::Indices(|_| 4), ..PICKS };
    const LABELS: Operand = Operand { content: Content::Indices(|case| case.dims[1]), ..ROWS };
    let (rows, sums) = (Family(ANY, &[X, ROWS]), Family(NUMBERS, &[X, ROWS]));
    let (moves, numbers) = (Family(ANY, &[X, PLACES, Y]), Family(NUMBERS, &[X, PLACES, Y]));
    const TAKE: [&str; 2] = ["x.take(i, 0, out, 'clip')", "torch.index_select(x, 0, i, out=out)"];
    const ADD: [&str; 2] = ["(np.add.at(out, i, x), out)[1]", "out.index_add_(0, i, x)"];
    vec![
        Family(ANY, &[X, PICKS]).value(".take", |g| g.x().take(g.axis, g.y()), ["x.take(i, axis, out, 'clip')", "torch.index_select(x, axis, i, out=out)"]).grows(2.0),
        Family(ANY, &[X, PLACES]).value(".take_along_axis", |g| g.x().take_along_axis(g.axis, g.y()), ["np.take_along_axis(x, i, axis)", "torch.gather(x, axis, i, out=out)"]).grows(4.0),
        moves.value(".scatter", |g| g.x().scatter(g.axis, g.y(), g.z()), ["(np.copyto(out, x), np.put_along_axis(out, i, y, axis), out)[2]", "torch.scatter(x, axis, i, y, out=out)"]).grows(4.0),
        Family(ANY, &[X, Y]).value(".slice_scatter", |g| g.x().slice_scatter(0, 0, g.y().slice(0, ..1)), ["np.concatenate([y[:1], x[1:]], out=out)", "torch.slice_scatter(x, y[:1], 0, 0, 1)"]),
        numbers.value(".scatter_add", |g| g.x().scatter_add(g.axis, g.y(), g.z()), ["", "torch.scatter_add(x, axis, i, y, out=out)"]).grows(4.0),
        numbers.value(".scatter_max", |g| g.x().scatter_max(g.axis, g.y(), g.z()), ["", "torch.scatter_reduce(x, axis, i, y, 'amax', out=out)"]).grows(4.0),
        Family(ANY, &[LABELS]).value(".length_mask", |g| g.x().length_mask(g.dims[1]), ["np.arange(shape[1]) < i[:, None]", "torch.arange(shape[1]) < i[:, None]"]).rank(2),
        Family(ANY, &[LABELS]).value(".one_hot", |g| g.x().one_hot(g.dims[1], g.dtype), ["np.equal(i[:, None], np.arange(shape[1]), out=out)", "out.zero_().scatter_(1, i[:, None], 1)"]).rank(2),
        Family(ANY, &[X]).blob(".nonzero", |g| g.x().nonzero(), ["np.argwhere(x)", "x.nonzero()"]).grows(8.0),
        Family(ANY, &[X, MASK]).blob(".masked_select", |g| g.x().masked_select(g.y())?.eval(), ["x[m]", "x.masked_select(m)"]).grows(2.0),
        Family(ANY, &[X, COUNTS]).blob(".repeat_each", |g| g.x().repeat_each(g.axis, g.y())?.eval(), ["x.repeat(i, axis)", "x.repeat_interleave(i, axis)"]).grows(4.0),
        rows.call("take", |g| g.x(), |g, out| take(Check, &g.views[1], &g.views[0], out), TAKE).grows(2.0),
        rows.call("take of elements", |g| g.x(), |g, out| take(Check, &g.views[1], &g.views[0], out), TAKE).rank(1).grows(4.0),
        sums.call("add_take_grad", |g| g.x(), |g, out| add_take_grad(Check, &g.views[1], &g.views[0], out), ADD).grows(2.0),
        sums.call("add_take_grad of elements", |g| g.x(), |g, out| add_take_grad(Check, &g.views[1], &g.views[0], out), ADD).rank(1).grows(4.0),
        Family(NUMBERS, &[X, ROWS, ASCENDING]).call("add_take_grad_sorted", |g| g.x(), |g, out| add_take_grad_sorted(&g.views[2], &g.views[1], &g.views[0], out), [
            "(np.add.at(out, j, x[i]), out)[1]", "out.index_add_(0, j, x[i])"]).grows(2.0),
        rows.call("index_fill", |g| g.x(), |g, out| index_fill(&g.views[1], &g.views[0], out), ["(out.__setitem__(i, x), out)[1]", "out.index_copy_(0, i, x)"]).grows(2.0),
    ]
}
