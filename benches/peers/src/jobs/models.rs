//! The models of the training jobs, written as a user would write them. `jobs.py` has their PyTorch equivalents.

use blobmath::{nn::*, *};

/// Classifies each position of a sequence.
pub struct Tagger<R> {
    pub recurrent: R,
    pub head: Linear,
}
parameters!(impl[R: Parameters] Tagger<R> { recurrent, head });

type Expert = (Linear, Lambda, Linear);

/// A mixture-of-experts layer that routes each token to two experts.
pub struct Mixture {
    norm: LayerNorm,
    router: Linear,
    experts: Vec<Expert>,
}
parameters!(Mixture { norm, router, experts });

impl Mixture {
    pub fn new(width: usize, count: usize) -> Result<Mixture> {
        let expert = |_| {
            Ok((
                Linear::new(width, 2 * width)?,
                Lambda(|x| x.gelu()),
                Linear::new(2 * width, width)?,
            ))
        };
        let (norm, router) = (LayerNorm::new(width)?, Linear::new(width, count)?);
        Ok(Mixture { norm, router, experts: (0..count).map(expert).collect::<Result<_>>()? })
    }

    pub fn forward<'a>(&'a self, x: Expr<'a>) -> Result<Expr<'a>> {
        let mut y = x.materialize()?;
        let x = self.norm.forward(&y).materialize()?;
        let gates = self.router.forward(&x).softmax(1).materialize()?;
        let chosen = gates.clone().top_k(1, 2)[1].clone().eval()?;
        for (index, expert) in self.experts.iter().enumerate() {
            let rows = Expr::from(chosen.eq(index).any(1).nonzero()?);
            if rows.shape()?[0] > 0 {
                let [x, gate] = [x.clone(), gates.clone().slice(1, index..=index)]
                    .map(|it| it.take(0, rows.clone().flatten(0)));
                y = y.scatter_add(0, rows, expert.forward(x) * gate);
            }
        }
        Ok(y)
    }
}

pub struct Recommender {
    users: Embedding,
    items: Embedding,
}
parameters!(Recommender { users, items });

impl Recommender {
    pub fn new(rows: usize, width: usize) -> Result<Recommender> {
        Ok(Recommender {
            users: Embedding::new(rows, width)?,
            items: Embedding::new(rows / 10, width)?,
        })
    }

    pub fn loss<'a>(&'a self, [users, items, ratings]: [View<'a>; 3]) -> Expr<'a> {
        (self.users.forward(users) * self.items.forward(items)).mean(1).squared_error(ratings)
    }
}
