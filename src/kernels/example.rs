//! Doc tests for what exists only inside a kernel.

/// Shows one line, and runs it in this entry of a table that is given one call.
macro_rules! example {
    (eval: $code:literal) => {
        example!(eval(Eval) after "", for "axpy(3, [1.0, 2.0], &mut [10.0, 20.0])": $code)
    };
    (softmax: $code:literal) => {
        example!(softmax(Softmax) after "", for "softmax(0, [1.0, 2.0], &mut [0.0; 2])": $code)
    };
    (loss: $code:literal) => {
        example!(
            loss(ClassLoss) after "let ClassLoss::CrossEntropy { targets, .. } = call else { panic!() };\n",
            for "cross_entropy_loss(Loss::default().ignore_label(-1).smoothing(0.25), Blob::zeros([1, 2], DType::F32)?, [1])": $code
        )
    };
    (pass: $code:literal) => {
        example!(
            fused(Fused) after "let Fused::EvalAll { mut passes, .. } = call else { panic!() };\n",
            for "eval_all([[1.0, 2.0].as_view() + 1, [3.0, 4.0].as_view() * 2])": $code
        )
    };
    ($entry:ident($Call:ident) after $first:literal, for $call:literal: $code:literal) => {
        concat!(
            "```\n# use blobmath::{kernels::*, *};\n# struct Mine;\n# impl Kernels for Mine {\n",
            "# fn fusion(&self) -> Fusion { Fusion::ALL }\n# fn offers(&self, _: FusedOp) -> bool { true }\n",
            "# fn ", stringify!($entry), "(&self, mut call: ", stringify!($Call), "<'_>) -> Result<()> {\n",
            "// In a table's `", stringify!($entry), "`, for `", $call, "`:\n", $first, $code, "\n",
            "# Ok(()) } }\n# Context::new(register(\"mine\", |_| Ok(Mine))?)?.pin()?;\n",
            "# ", $call, "?;\n# assert_eq!(current::stats()?.kernel_calls, 1);\n# Ok::<(), Error>(())\n```"
        )
    };
}

pub(super) use example;
