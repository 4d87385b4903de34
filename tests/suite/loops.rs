//! Loops as one node, and values in the middle of a forward pass.

use blobmath::{DType::*, nn::*, optim::Optimizer, *};

use crate::common::*;

/// From the weights, the state and one row, to the next state and an output.
type Body = for<'a> fn(&'a [Blob; 3], Expr<'a>, Expr<'a>) -> [Expr<'a>; 2];

/// The state and a row are `(2, 3)`. The weights are `(3, 3)`, `(3,)` and a scalar.
const BODIES: [Body; 9] = [
    |[w, b, s], h, x| {
        let h = (h.matmul(w.t()) * s + b + x).tanh();
        [h.clone(), h]
    },
    // A weight on the left, twice, and an output that is an input.
    |[w, b, s], h, x| [(w.matmul(h.t()).t() + x.clone().matmul(w)).sin() * b * s, x],
    // Kernels with gradients of their own, and a value that is the same in each step.
    |[w, b, s], h, x| {
        [
            (h + x).layer_norm(1e-3).softmax(1) * (w.matmul(b) * s).exp(),
            b.broadcast([2, 3]).unwrap().expr(),
        ]
    },
    // A lookup that depends on the state.
    |[w, b, s], h, x| [w.take(0, h.clone().argmax(1)) * &x + b * s, h.clone() * h.sum(keepdims(1))],
    // A state that is only passed on, and one that is never read.
    |[w, b, s], h, x| [h.clone(), (x * h).matmul(w) * b * s],
    |[w, b, s], _, x| [x.clone().matmul(w) + b, x * s],
    // `recompute`, `detach`, and a custom gradient rule whose value is the same in each step.
    |[w, b, s], h, x| {
        let h = h.recompute(|h| (h.matmul(w) + x.clone().detach()).sigmoid());
        [h * s, b.broadcast([2, 3]).unwrap().expr().with_grad([x + b], |dy| [dy * 2])]
    },
    // A gradient within the body.
    |[w, b, s], h, x| {
        let energy = (h.clone().matmul(w) + b).tanh().sum(..) * s;
        [&h - energy.grad(&h) + &x, x * h]
    },
    // A loop within the loop, which reads the outer state.
    |[w, b, s], h, x| {
        let ([last], [all]) = scan([b], [x], |[v], [row]| {
            let v = (w.matmul(v) * s + row * h.clone().mean(0)).tanh();
            ([v.clone()], [v])
        });
        [all, h * last]
    },
];

#[test]
fn a_scan_gives_what_its_unrolled_steps_do_with_two_orders_of_gradients() {
    on_every_device(|| {
        let weights = [noise([3, 3], F64), noise([3], F64), noise([], F64)];
        let (first, xs) = (noise([2, 3], F64), noise([4, 2, 3], F64));
        for (index, body) in BODIES.into_iter().enumerate() {
            let (is_reversed, weights) = (index % 2 == 1, &weights);
            let step = |[h]: [_; 1], [x]: [_; 1]| {
                let [h, y] = body(weights, h, x);
                ([h], [y])
            };
            let ([last], [ys]) = if is_reversed {
                scan_reversed([&first], [&xs], step)
            } else {
                scan([&first], [&xs], step)
            };
            let (mut h, mut each) = (first.expr(), vec![Expr::from(0); 4]);
            for at in if is_reversed { [3, 2, 1, 0] } else { [0, 1, 2, 3] } {
                [h, each[at]] = body(weights, h, xs.expr().index(0, at));
            }
            let [looped, unrolled] = [[last, ys], [h, stack(0, each)]].map(|[last, ys]| {
                let targets = || weights.iter().chain([&first, &xs]);
                // With this term, each target has a gradient.
                let loss = targets()
                    .fold(last.clone().sin().sum(..) + ys.clone().cos().sum(..), |loss, it| {
                        loss + it.sin().sum(..)
                    });
                let gradients = Vec::from_iter(targets().map(|it| loss.grad(it)));
                let size = stack(
                    0,
                    Vec::from_iter(gradients.iter().map(|it| it.clone().square().sum(..))),
                )
                .sum(..);
                let all = [last, ys]
                    .into_iter()
                    .chain(gradients)
                    .chain(targets().map(|it| size.grad(it)));
                concat(0, Vec::from_iter(all.map(|it| it.flatten(0)))).eval()
            });
            println!("body {index}");
            assert_close(looped?, values(unrolled?), 1e-9);
        }
        Ok(())
    });
}

#[test]
fn states_of_any_dtype_and_no_state_at_all() {
    on_every_device(|| {
        for dtype in all_dtypes() {
            let xs = blob([3], dtype, [1, 0, 1]);
            let ([last], [earlier]) =
                scan([filled([], dtype, 0)], [&xs], |[before], [x]| ([x], [before]));
            assert_expr(last, [1]);
            assert_expr(earlier, [0, 1, 0]);
        }
        // A 16-bit state is rounded in each step, so adding 1 to 256 changes nothing.
        let ([sum], []) =
            scan([filled([], BF16, 254)], [range(0, 9, 1, 1)], |[sum], _| ([sum + 1], []));
        assert_expr(sum, [256]);
        let (w, none) = (filled([], F64, 3), Vec::<Expr>::new());
        let (_, [ys]) = scan(none, [&[1.0, 2.0]], |none, [x]| (none, [x * &w]));
        assert_expr(ys.sum(..).grad(&w), [3]);
        let ([last], [ys]) = scan([&w], [Blob::zeros([0, 2], F64)?], |[h], [x]| ([h * 2], [x]));
        assert_eq!((last.item()?, ys.eval()?.shape().to_vec()), (3.0, vec![0, 2]));
        Ok(())
    });
}

#[test]
fn a_while_loop_stops_when_its_condition_fails() {
    on_every_device(|| {
        let limit = filled([1], F64, 100);
        let doubled = |first: f64| {
            while_loop([first, 0.0], |[x, _]| x.lt(&limit), |[x, count]| [x * 2, count + 1])
        };
        assert_expr(stack(0, doubled(3.0)), [192, 6]);
        assert_expr(stack(0, doubled(300.0)), [300, 0]);
        let first = filled([], F64, 1);
        let [grown] = while_loop([&first], |_| false.into(), |[x]| [x * 2]);
        assert_error(grown.grad(&first).eval(), ErrorKind::Argument, &["while_loop", "use `scan`"]);
        let [x] = while_loop([&limit], |[x]| x, |state| state);
        assert_error(x.eval(), ErrorKind::DType, &["the condition is f64"]);
        Ok(())
    });
}

#[test]
fn a_faulty_loop_is_an_error_that_writes_nothing() {
    on_every_device(|| {
        let (h, xs) = (filled([2], F32, 1), filled([3, 2], F32, 1));
        let last = |body: &dyn Fn(Expr) -> Expr| {
            scan([&h], [&xs], |[h], _| ([body(h)], [])).0[0].clone().eval()
        };
        assert_error(
            last(&|h| h.sum(..)),
            ErrorKind::Shape,
            &["scan", "state 0 is ()", "loops.rs"],
        );
        assert_error(last(&|h| h.cast(F64)), ErrorKind::DType, &["state 0 is f64"]);
        assert_error(last(&|h| h.reshape([5])), ErrorKind::Shape, &["reshape"]);
        assert_error(
            last(&|h| Dropout::new(0.5).unwrap().forward(h)),
            ErrorKind::Argument,
            &["same in every step"],
        );
        let norm = BatchNorm::new(1)?;
        let ([normed], []) =
            scan([&h], [&xs], |[h], _| ([norm.forward(h.unsqueeze(1)).flatten(0)], []));
        assert_error(normed.eval(), ErrorKind::Argument, &["running statistics"]);
        let ([uneven], []) = scan([&h], [&xs, &h], |state, _| (state, []));
        assert_error(uneven.eval(), ErrorKind::Shape, &["xs[1] is (2,)"]);

        let mut escaped = None;
        let (_, [rows]) =
            scan([&h], [&[0, 1, 2]], |[h], [at]| ([escaped.insert(h).clone()], [xs.take(1, at)]));
        assert_error(escaped.unwrap().eval(), ErrorKind::Argument, &["closure's argument"]);
        assert_refused(
            &mut filled([3, 3], F32, 7),
            |out| assign(out, rows),
            ErrorKind::Index,
            &["step 2 of the loop"],
        );
        Ok(())
    });
}

#[test]
fn a_body_is_planned_once_and_a_long_loop_takes_linear_memory() {
    on(&Device::cpu(), 1, || {
        let lstm = Lstm::new(2, 4, 1)?;
        let train = |steps: usize| {
            let x = noise([1, steps, 2], F32);
            let loss = lstm.forward(&x).0.square().mean(..);
            current::reset_stats()?;
            eval_all(Vec::from_iter(lstm.named().into_iter().map(|(_, blob)| loss.grad(blob))))?;
            current::stats()
        };
        let (first, short, long) = (train(10)?, train(1000)?, train(100_000)?);
        assert_eq!((first.plans, short.plans, long.plans), (3, 1, 1));
        assert!(long.bytes_peak < 100_000 * 4 * 4 * 24, "{long}");

        // If no gradient is taken, the loop saves no states for a backward pass.
        let x = noise([10_000, 64], F32);
        current::reset_stats()?;
        scan([filled([64], F32, 0)], [&x], |[h], [x]| ([(h.sin() + x).tanh()], [])).0[0]
            .clone()
            .eval()?;
        assert!(current::stats()?.bytes_peak < 4 * x.len() as u64 + (1 << 16));
        Ok(())
    });
}

#[test]
fn recurrent_layers_give_the_same_bits_at_any_thread_count() {
    let trained = |threads| {
        on(&Device::cpu(), threads, || {
            let (mut lstm, x) =
                (Lstm::new(24, 96, Layers::new(2).dropout(0.2))?, noise([48, 6, 24], F32));
            let mut adam = Optimizer::adam(&lstm, 0.01)?;
            (0..2).try_for_each(|_| {
                adam.step(&mut lstm, |lstm| lstm.forward(&x).0.squared_error(1)).map(drop)
            })?;
            Ok(crate::models::all_bits(&lstm))
        })
    };
    assert_eq!(trained(1), trained(3));
}

#[test]
fn recurrent_layers_check_their_inputs() -> Result<()> {
    let (lstm, x) = (Lstm::new(3, 4, 1)?, filled([2, 5, 3], F32, 1));
    let state = |input: Sequences| lstm.forward(input).1[1].clone().eval();
    assert_error(
        state(x.index(0, 0)?.into()),
        ErrorKind::Shape,
        &["Lstm::forward", "(batch, positions, inputs)"],
    );
    assert_error(state(Sequences::new(&x).lengths(&[5, 6])), ErrorKind::Index, &["is 6"]);
    assert_error(state(Sequences::new(&x).lengths(&[5])), ErrorKind::Shape, &["2 sequences"]);
    assert_error(state(Sequences::new(&x).state([&x])), ErrorKind::Argument, &["must have 2"]);
    assert_error(state(Sequences::new(&x).state([&x, &x])), ErrorKind::Shape, &["[1, 2, 4]"]);
    assert_error(state(x.cast(F64).into()), ErrorKind::DType, &["f64"]);
    assert_values(state(Sequences::new(&x).lengths(&[0, 0]))?, [0; 8]);
    assert_eq!(state(x.slice(0, ..0)?.into())?.shape(), [1, 0, 4]);
    assert_eq!(lstm.forward(x.slice(1, ..0)?).0.eval()?.shape(), [2, 0, 4]);
    Ok(())
}

#[test]
fn a_value_in_each_layer_costs_one_more_forward_pass() {
    on_every_device(|| {
        let layers = (0..32)
            .map(|_| Ok((Linear::new(4, 4)?, BatchNorm::new(4)?)))
            .collect::<Result<Vec<_>>>()?;
        let x = noise([8, 4], F32);
        let train = |logs: bool| {
            let mut model = layers.clone();
            let mut sgd = Optimizer::sgd(&model, 0.01)?;
            current::reset_stats()?;
            sgd.step(&mut model, |model| {
                let y = model.iter().try_fold(x.expr(), |x, layer| {
                    let y = layer.forward(x.clone()).tanh() * 0.1 + x;
                    if logs {
                        y.materialize().and_then(|y| y.clone().max(..).item().map(|_| y))
                    } else {
                        Ok(y)
                    }
                });
                Expr::from(y).squared_error(1)
            })?;
            let calls = current::stats()?.kernel_calls;
            Ok::<_, Error>((
                calls,
                Vec::from_iter(model.named().into_iter().flat_map(|(_, blob)| values(blob))),
            ))
        };
        let ((plain_calls, plain), (calls, logged)) = (train(false)?, train(true)?);
        assert!(calls < 2 * plain_calls, "{calls} against {plain_calls}");
        assert_close(logged.as_slice(), plain, 1e-5);
        Ok(())
    });
}
