//! The classification losses: negative log-likelihood and softmax cross-entropy.

use super::table;
use crate::{Expr, Labels, Result, onnx::call::Call};

const LOSS: &str = "ignore_index reduction=none|sum|mean";

table! {
    "NegativeLogLikelihoodLoss", "xcc", LOSS, One(|c| Ok(c.x(0)?.nll_loss(1, labels(c)?)));
    "SoftmaxCrossEntropyLoss", "xcc>2", LOSS, Several(cross_entropy);
}

fn labels<'a>(call: &Call<'a>) -> Result<Labels<'a>> {
    let labels = call.int("ignore_index").into_iter().fold(Labels::new(call.x(1)?), Labels::ignore);
    let labels = call.optional(2)?.into_iter().fold(labels, Labels::weights);
    Ok(match call.text("reduction") {
        Some("none") => labels.unreduced(),
        Some("sum") => labels.summed(),
        _ => labels,
    })
}

fn cross_entropy<'a>(call: &Call<'a>) -> Result<Vec<Expr<'a>>> {
    Ok(vec![call.x(0)?.cross_entropy(1, labels(call)?), call.x(0)?.log_softmax(1)])
}
