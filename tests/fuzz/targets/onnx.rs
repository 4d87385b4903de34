#![no_main]

use blobmath_tests::onnx;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    onnx::check(bytes);
    let (nodes, mut choices) =
        (Vec::from_iter(onnx::NODES.lines()), arbitrary::Unstructured::new(bytes));
    if let Ok(model) =
        choices.choose(&nodes).and_then(|node| onnx::random_node(node, 12, &mut choices))
    {
        onnx::check(&model);
    }
});
