//! Generates doc tests for types that exist only while a kernel runs, such as `Call` and `Input`.

/// Builds a doc test that shows one line of code, and runs it inside a hidden kernel table that receives one call.
macro_rules! example {
    (eval: $code:literal) => {
        example!(run after "let program = call.passes()[0].program;\n", for "axpy(3, [1.0, 2.0], &mut [10.0, 20.0])": $code)
    };
    (softmax: $code:literal) => {
        example!(run after "", for "softmax(0, [1.0, 2.0], &mut [0.0; 2])": $code)
    };
    (loss: $code:literal) => {
        example!(
            run after "let targets = op::Targets::of(&call).unwrap();\n",
            for "cross_entropy_loss(Loss::default().ignore_label(-1).smoothing(0.25), Blob::zeros([1, 2], DType::F32)?, [1])": $code
        )
    };
    (squares: $code:literal) => {
        example!(run after "", for "assign(&mut [0.0], [3.0, 4.0].as_view().norm(keepdims(0), 2))": $code)
    };
    (reduce: $code:literal) => {
        example!(run after "", for "assign(&mut [0.0], [1.0, 2.0].as_view().sum(keepdims(0)))": $code)
    };
    (query: $code:literal) => {
        example!(
            "supports", "assign(&mut [0.0; 2], [1.0, 2.0].as_view().rms_norm(0.0))",
            "# fn run(&self, _: Call) -> Result<()> { Ok(()) }\n# fn supports(&self, query: Query) -> bool { if query.input(0).is_some() {\n",
            "", $code, "# } true }"
        )
    };
    (run after $first:literal, for $call:literal: $code:literal) => {
        example!("run", $call, "# fn supports(&self, _: Query) -> bool { true }\n# fn run(&self, mut call: Call) -> Result<()> {\n", $first, $code, "# Ok(()) }")
    };
    ($method:literal, $call:literal, $start:literal, $first:literal, $code:literal, $end:literal) => {
        concat!(
            "```\n# use blobmath::{kernels::*, *};\n# struct Mine;\n# impl Kernels for Mine {\n", $start,
            "// In a table's `", $method, "`, for `", $call, "`:\n", $first, $code, "\n", $end, " }\n",
            "# Context::new(register(\"mine\", |_| Ok(Mine))?)?.pin()?;\n",
            "# ", $call, "?;\n# assert_eq!(current::stats()?.kernel_calls, 1);\n# Ok::<(), Error>(())\n```"
        )
    };
}

pub(crate) use example;
