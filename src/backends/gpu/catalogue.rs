//! The list of GPU kernels, with the files in `source/` that make up each kernel.

pub struct KernelSource {
    pub name: &'static str,
    pub files: &'static [&'static str],
}

macro_rules! kernels {
    ($($NAME:ident: $($file:literal)*;)*) => {$(
        pub static $NAME: KernelSource = KernelSource { name: stringify!($NAME), files: &[$(text!($file)),*] };
    )*};
}

/// Includes a source file. The `#line` directive makes compiler errors name that file.
macro_rules! text {
    ($file:literal) => {
        concat!("#line 1 \"", $file, ".cl\"\n", include_str!(concat!("source/", $file, ".cl")))
    };
}

pub(super) use text;

kernels! {
    EVAL: "program" "quads" "quad_program" "eval";
    PASS: "program" "quads" "pass";
    TRANSPOSE: "program" "transpose";
    REDUCE: "program" "quads" "quad_program" "teams" "reduce";
    MATMUL: "program" "tiles" "matmul";
    CONVOLVE: "program" "tiles" "windows" "patches" "convolve";
    UNFOLD: "windows" "patches" "unfold";
    QUANTIZED: "program" "quantized";
    POOL: "program" "windows" "pool";
    ATTENTION: "teams" "tiles" "scores" "attention";
    WEIGH: "teams" "scores" "weigh";
    FEW_QUERIES: "scores" "strided_keys" "few_queries";
    PAGED: "paged" "few_queries";
    WRITE_PAGES: "write_pages";
    ROWS: "quads" "teams" "rows";
    RANDOM: "random";
    GATHER: "gather";
    SCATTER: "scatter";
    KEYS: "keys";
    MERGE: "merge";
    SELECT: "select";
    PICK: "pick";
}
