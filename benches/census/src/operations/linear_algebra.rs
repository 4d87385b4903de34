//! The module `linalg`.

use blobmath::{
    eval_all,
    linalg::{self, Factors::Reduced, MatrixNorm, Triangular},
};

use super::*;

/// Square matrices with about as many elements as the case has.
fn matrices(case: &Case) -> Vec<usize> {
    let side = case.dims[1].min(case.dims[0]).min(256);
    vec![case.dims[0] * case.dims[1] / (side * side), side, side]
}

#[rustfmt::skip]
pub fn all() -> Vec<Operation> {
    const A: Operand = Operand { name: "x", shape: matrices, content: Content::Between(1.0, 3.0) };
    const B: Operand = shaped("y", |case| [&matrices(case)[..2], &[case.k]].concat());
    const TRIPLES: Operand = shaped("x", |case| vec![case.dims[0] * case.dims[1] / 3, 3]);
    const WIDE: &[DType] = &[F32, F64];
    let (one, system) = (Family(WIDE, &[A]), Family(WIDE, &[A, B]));
    let operations = [
        one.value("linalg::cholesky", |g| linalg::cholesky(g.x().matmul(g.x().swap_axes(1, 2)) + blobmath::eye([g.views[0].shape()[1]; 2], g.dtype)), ["np.linalg.cholesky(x @ x.mT + np.eye(x.shape[1], dtype=x.dtype))", "torch.linalg.cholesky(x @ x.mT + torch.eye(x.shape[1]))"]),
        one.blob("linalg::qr", |g| eval_all(linalg::qr(g.x(), Reduced)).map(|[_, r]| r), ["np.linalg.qr(x)[1]", "torch.linalg.qr(x)[1]"]),
        one.blob("linalg::svd", |g| eval_all(linalg::svd(g.x(), Reduced)).map(|[_, s, _]| s), ["np.linalg.svd(x)[1]", "torch.linalg.svd(x)[1]"]),
        one.blob("linalg::eigh", |g| eval_all(linalg::eigh(g.x())).map(|[values, _]| values), ["np.linalg.eigh(x)[0]", "torch.linalg.eigh(x)[0]"]),
        one.value("linalg::slogdet", |g| linalg::slogdet(g.x())[1].clone(), ["np.linalg.slogdet(x)[1]", "torch.linalg.slogdet(x)[1]"]),
        one.value("linalg::svdvals", |g| linalg::svdvals(g.x()), ["np.linalg.svdvals(x)", "torch.linalg.svdvals(x)"]),
        one.value("linalg::eigvalsh", |g| linalg::eigvalsh(g.x()), ["np.linalg.eigvalsh(x)", "torch.linalg.eigvalsh(x)"]),
        one.value("linalg::det", |g| linalg::det(g.x()), ["np.linalg.det(x)", "torch.linalg.det(x)"]),
        one.value("linalg::inv", |g| linalg::inv(g.x()), ["np.linalg.inv(x)", "torch.linalg.inv(x)"]),
        one.value("linalg::pinv", |g| linalg::pinv(g.x(), None), ["np.linalg.pinv(x)", "torch.linalg.pinv(x)"]),
        one.value("linalg::matrix_rank", |g| linalg::matrix_rank(g.x(), None), ["np.linalg.matrix_rank(x)", "torch.linalg.matrix_rank(x)"]),
        one.value("linalg::matrix_power", |g| linalg::matrix_power(g.x(), 3), ["np.linalg.matrix_power(x, 3)", "torch.linalg.matrix_power(x, 3)"]),
        one.value("linalg::matrix_norm", |g| linalg::matrix_norm(g.x(), MatrixNorm::Frobenius), ["np.linalg.matrix_norm(x)", "torch.linalg.matrix_norm(x)"]),
        one.value("linalg::trace", |g| linalg::trace(g.x()), ["np.linalg.trace(x)", "x.diagonal(0, 1, 2).sum(1)"]),
        system.value("linalg::solve", |g| linalg::solve(g.x(), g.y()), ["np.linalg.solve(x, y)", "torch.linalg.solve(x, y)"]),
        system.value("linalg::solve_triangular", |g| linalg::solve_triangular(g.x(), g.y(), Triangular::UPPER), ["", "torch.linalg.solve_triangular(x, y, upper=True)"]),
        system.value("linalg::cholesky_solve", |g| linalg::cholesky_solve(g.x(), g.y()), ["", "y.cholesky_solve(x)"]),
        system.value("linalg::lstsq", |g| linalg::lstsq(g.x(), g.y(), None), ["", "torch.linalg.lstsq(x, y)[0]"]),
        Family(FLOATS, const { &[TRIPLES, Operand { name: "y", ..TRIPLES }] }).value("linalg::cross", |g| linalg::cross(g.x(), g.y()), ["np.cross(x, y)", "torch.linalg.cross(x, y)"]),
        Family(NUMBERS, const { &[shaped("x", |case| vec![case.dims[0]]), shaped("y", |case| vec![case.dims[1]])] }).value("linalg::outer", |g| linalg::outer(g.x(), g.y()), ["outer", "outer"]),
    ];
    operations.map(|it| it.rank(2).grows(4.0)).into()
}
