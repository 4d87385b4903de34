//! Reshaping, reordering, concatenation and array creation.

use blobmath::{INFER, Pad, concat, eye, linspace, meshgrid, range, stack};

use super::*;

#[rustfmt::skip]
pub fn all() -> Vec<Operation> {
    const ROW: Operand = shaped("x", |case| vec![case.dims[1]]);
    const COLUMN: Operand = shaped("y", |case| vec![case.dims[0]]);
    const PART: Operand = shaped("x", |case| { let mut shape = case.dims.clone(); shape[case.axis] = 1; shape });
    let (any, anys, none) = (Family(ANY, &[X]), Family(ANY, &[X, Y]), Family(ANY, &[]));
    let matrices = Geometry::Array(2, 3);
    vec![
        any.value(".t", |g| g.x().t(), ["x.T", "x.t()"]).rank(2),
        any.value(".swap_axes", |g| g.x().swap_axes(0, g.axis), ["x.swapaxes(0, axis)"; 2]).on(matrices),
        any.value(".move_axis", |g| g.x().move_axis(g.axis, -1), ["np.moveaxis(x, axis, -1)", "x.movedim(axis, -1)"]).rank(3),
        any.value(".permute", |g| g.x().permute(&[2, 0, 1]), ["x.transpose(2, 0, 1)", "x.permute(2, 0, 1)"]).rank(3),
        any.value(".reshape", |g| g.x().reshape([g.n, INFER]), ["x.reshape(n, -1)"; 2]),
        any.value(".flatten", |g| g.x().flatten(0), ["x.ravel()", "x.flatten()"]),
        any.value(".unsqueeze", |g| g.x().unsqueeze(0), ["x[None]"; 2]),
        any.value(".squeeze", |g| g.x().slice(0, ..1).squeeze(0), ["x[:1].squeeze(0)"; 2]).on(matrices),
        Family(ANY, &[PART]).value(".broadcast", |g| g.x().broadcast(g.dims), ["(np.copyto(out, x), out, axis)[1]", "out.copy_(x)"]),
        any.value(".slice", |g| g.x().slice(-1, 1..), ["x[..., 1:]"; 2]),
        any.value(".step", |g| g.x().step(-1, 3), ["x[..., ::3]"; 2]),
        any.value(".index", |g| g.x().index(-1, 1), ["x[..., 1]"; 2]).on(matrices),
        any.value(".flip", |g| g.x().flip(g.axis), ["np.flip(x, axis)", "x.flip(axis)"]),
        any.value(".diagonal", |g| g.x().diagonal(0), ["x.diagonal(0, -2, -1)"; 2]).on(matrices),
        any.value(".detach", |g| g.x().detach(), ["(x)", "x.detach()"]),
        any.value(".split", |g| { let [_, rest] = g.x().split(g.axis, [1, INFER]); rest }, ["np.split(x, [1], axis)[1]", "x.split([1, n - 1], axis)[1]"]),
        any.value(".unstack", |g| g.x().slice(-1, ..2).unstack(-1).map_or_else(Expr::from, |mut it| it.remove(1)), ["np.unstack(x[..., :2], axis=-1)[1]", "x[..., :2].unbind(-1)[1]"]).on(matrices),
        anys.value("concat", |g| concat(g.axis, [g.x(), g.y()]), ["np.concatenate((x, y), axis, out=out)", "torch.cat((x, y), axis, out=out)"]).grows(2.0),
        anys.value("stack", |g| stack(g.axis + 1, [g.x(), g.y()]), ["np.stack((x, y), axis + 1, out=out)", "torch.stack((x, y), axis + 1, out=out)"]).grows(2.0),
        any.value(".tile", |g| g.x().tile([2, 2]), ["np.tile(x, (2, 2))", "x.tile(2, 2)"]).grows(4.0),
        any.value(".repeat", |g| g.x().repeat(g.axis, 3), ["x.repeat(3, axis)", "x.repeat_interleave(3, axis)"]).grows(3.0),
        any.value(".roll", |g| g.x().roll(g.axis, g.k as isize), ["np.roll(x, k, axis)", "x.roll(k, axis)"]),
        any.value(".pad", |g| g.x().pad([-2, -1], [1, 2], Pad::Constant(0.0)), ["np.pad(x, [(0, 0)] * (x.ndim - 2) + [(1, 2)] * 2)", "F.pad(x, (1, 2, 1, 2))"]).on(matrices),
        any.value(".pad by reflection", |g| g.x().pad(-1, [1, 1], Pad::Reflect), ["np.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, 1)], 'reflect')", "F.pad(x, (1, 1), 'reflect')"]).on(matrices),
        any.value(".tril", |g| g.x().tril(0), ["np.tril(x)", "tril"]).on(matrices),
        any.value(".triu", |g| g.x().triu(1), ["np.triu(x, 1)", "torch.triu(x, 1, out=out)"]).on(matrices),
        any.value(".zeros_like", |g| g.x().zeros_like(), ["(out.fill(0), out)[1]", "out.zero_()"]),
        any.value(".ones_like", |g| g.x().ones_like(), ["(out.fill(1), out)[1]", "out.fill_(1)"]),
        Family(NUMBERS, &[X]).value(".full_like", |g| g.x().full_like(5), ["(out.fill(5), out)[1]", "out.fill_(5)"]),
        none.value("eye", |g| eye([g.dims[0], g.dims[1]], g.dtype), ["np.eye(*shape, dtype=dtype)", "torch.eye(*shape, out=out)"]).rank(2),
        Family(&[I32, I64, F32, F64], &[]).value("range", counting, ["np.arange(n, dtype=dtype)", "torch.arange(n, out=out)"]).rank(1),
        Family(&[F32, F64], &[]).value("linspace", spacing, ["np.linspace(0, 1, n, dtype=dtype)", "torch.linspace(0, 1, n, out=out)"]).rank(1),
        Family(ANY, &[ROW, COLUMN]).value("meshgrid", |g| stack(0, meshgrid([g.x(), g.y()])), [
            "np.stack(np.meshgrid(x, y, copy=False), out=out)", "torch.stack(torch.meshgrid(x, y, indexing='xy'), out=out)"]).rank(2).grows(2.0),
    ]
}

fn counting<'a>(given: &'a Given) -> Expr<'a> {
    match given.dtype {
        I32 => range(0, given.n as i32, 1, 1),
        I64 => range(0, given.n as i64, 1, 1),
        F32 => range(0.0, given.n as f32, 1.0, 1),
        _ => range(0.0, given.n as f64, 1.0, 1),
    }
}

fn spacing<'a>(given: &'a Given) -> Expr<'a> {
    if given.dtype == F32 { linspace(0f32, 1.0, given.n) } else { linspace(0f64, 1.0, given.n) }
}
