//! Assembles a kernel's source code from `#define`s, the driver's prelude and the files in `source/`.

use std::fmt::{Debug, Write};

use super::{
    catalogue::text,
    code::{FIRST_RESULT, MAX_STEPS, PRODUCT},
    driver::{DeviceProperties, THREADS},
    launch::{Binding, COUNTER, Launch, MAX_BUFFERS, MAX_WORDS},
};
use crate::{
    base::{Bounds, Convolution, DType, GROUP, LEAST_PEAK, PANEL, Reducer},
    table::Op,
};

/// The operation that `source/rows.cl` performs.
#[derive(Clone, Copy, Debug)]
pub enum RowOp {
    Softmax,
    LogSoftmax,
    Normalize,
    SoftmaxBackward,
    LogSoftmaxBackward,
    NormBackward,
    SoftmaxGrad,
    CrossEntropy,
}

impl RowOp {
    pub const ALL: [RowOp; 8] = [
        RowOp::Softmax,
        RowOp::LogSoftmax,
        RowOp::Normalize,
        RowOp::SoftmaxBackward,
        RowOp::LogSoftmaxBackward,
        RowOp::NormBackward,
        RowOp::SoftmaxGrad,
        RowOp::CrossEntropy,
    ];
}

/// The passes that `source/rows.cl` makes over a row, in order.
#[derive(Clone, Copy, Debug)]
pub enum Sweep {
    Greatest,
    Ties,
    Gaps,
    Exponentials,
    Largest,
    Sum,
    Residues,
    Squares,
    Gradients,
    Products,
    Results,
}

impl Sweep {
    const ALL: [Sweep; 11] = {
        use Sweep::*;
        [
            Greatest,
            Ties,
            Gaps,
            Exponentials,
            Largest,
            Sum,
            Residues,
            Squares,
            Gradients,
            Products,
            Results,
        ]
    };
}

/// What `source/attention.cl` computes: the forward results, the gradient of the queries, or the gradients of the keys
/// and values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Results,
    OfQueries,
    OfKeys,
}

/// The operation that `source/quantized.cl` performs.
#[derive(Clone, Copy, Debug)]
pub enum QuantizedOp {
    Rounding,
    MultiplyingBlocks,
    MultiplyingFloats,
    Decoding,
    Expanding,
}

/// The distribution that `source/random.cl` samples from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DistributionKind {
    Uniform,
    Gaussian,
    Bernoulli,
    Permutation,
}

impl DistributionKind {
    pub const ALL: [DistributionKind; 4] = [
        DistributionKind::Uniform,
        DistributionKind::Gaussian,
        DistributionKind::Bernoulli,
        DistributionKind::Permutation,
    ];
}

/// Which settings a kernel has compiled in, and the arguments that it takes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Signature {
    pub is_specialised: bool,
    pub has_words_in_memory: bool,
    pub buffers: usize,
    pub words: usize,
    /// The number of tensors in a multi-tensor launch, and otherwise 0. Each adds one word, and one buffer for each bit
    /// set in `varying`.
    pub members: usize,
    pub varying: u64,
}

impl Signature {
    pub fn new(launch: &Launch, words: usize, is_specialised: bool) -> Signature {
        let has_words_in_memory = words > MAX_WORDS;
        let (buffers, words) =
            if is_specialised { (launch.operand_count(), words) } else { (MAX_BUFFERS, MAX_WORDS) };
        let (buffers, words) =
            if has_words_in_memory { (MAX_BUFFERS, 1) } else { (buffers, words) };
        Signature { is_specialised, has_words_in_memory, buffers, words, members: 0, varying: 0 }
    }

    pub fn compiles_in(self, binding: Binding) -> bool {
        binding <= if self.is_specialised { Binding::Constant } else { Binding::Variant }
    }
}

/// Assembles a source that needs only the prelude and `values.cl`.
pub fn standalone(properties: &DeviceProperties, text: &str) -> String {
    let mut source = Source::default();
    source.define("HAS_F64", u8::from(properties.has_f64));
    source.define_constants();
    source.0 + properties.prelude + text!("values") + text
}

pub fn assemble(properties: &DeviceProperties, launch: &Launch, signature: Signature) -> String {
    let mut source = Source::default();
    source.define_launch(launch, signature);
    source.define_members(properties, signature);
    source.0 += &standalone(properties, "");
    // `real.cl` is included once for each float type. The launch's own type comes last, so that it stays defined as
    // `real`.
    let mut reals = [(DType::F32, "float", "x##f"), (DType::F64, "double", "x")];
    reals.rotate_left(usize::from(launch.real == DType::F32));
    for (dtype, name, constant) in
        reals.into_iter().filter(|real| properties.has_f64 || real.0 == DType::F32)
    {
        source.0 += "#undef real\n#undef R\n#undef C\n";
        source.define("real", name);
        source.define("R(name)", format_args!("name##_{dtype}"));
        source.define("C(x)", constant);
        source.0 += text!("real");
    }
    source
        .0
        .extend([text!("opcodes"), text!("operands")].iter().chain(launch.kernel.files).copied());
    source.0 + text!("entry")
}

#[derive(Default)]
struct Source(String);

impl Source {
    fn define(&mut self, name: impl std::fmt::Display, value: impl std::fmt::Display) {
        writeln!(self.0, "#define {name} {value}").expect("a string takes any text");
    }

    /// Defines each variant's name as its position in the list, which is also its discriminant.
    fn define_variants(&mut self, prefix: &str, variants: &[impl Debug]) {
        for (index, variant) in variants.iter().enumerate() {
            self.define(format_args!("{prefix}{variant:?}"), index);
        }
    }

    fn define_constants(&mut self) {
        use Reducer::*;
        self.define_variants("", &DType::ALL);
        self.define_variants("OP_", Op::ALL);
        self.define_variants("", &[Sum, Mean, Prod, Max, Min, ArgMax, ArgMin]);
        self.define_variants("", &[Bounds::Check, Bounds::Clip, Bounds::Wrap]);
        self.define_variants("", &RowOp::ALL);
        self.define_variants("FOR_", &Sweep::ALL);
        self.define_variants("", &DistributionKind::ALL);
        self.define_variants(
            "",
            &[
                QuantizedOp::Rounding,
                QuantizedOp::MultiplyingBlocks,
                QuantizedOp::MultiplyingFloats,
                QuantizedOp::Decoding,
                QuantizedOp::Expanding,
            ],
        );
        self.define("LEAST_PEAK", format_args!("{LEAST_PEAK:e}f"));
        self.define_variants("", &[Stage::Results, Stage::OfQueries, Stage::OfKeys]);
        self.define_variants(
            "",
            &[Convolution::Forward, Convolution::Transposed, Convolution::Weights],
        );
        let sizes: u64 =
            DType::ALL.iter().map(|&dtype| (dtype.size() as u64) << (4 * dtype as u8)).sum();
        self.define("SIZES", format_args!("((u64){sizes:#x})"));
        for (name, value) in [
            ("OP_Cast", Op::ALL.len()),
            ("COUNTER", COUNTER as usize),
            ("THREADS", THREADS),
            ("PANEL", PANEL),
            ("GROUP_K", GROUP),
            ("PRODUCT", PRODUCT),
            ("FIRST_RESULT", FIRST_RESULT),
            ("MAX_STEPS", MAX_STEPS),
        ] {
            self.define(name, value);
        }
    }

    /// Defines the macros through which `source/entry.cl` accesses the buffers of a multi-tensor launch.
    fn define_members(&mut self, properties: &DeviceProperties, signature: Signature) {
        let each = signature.varying.count_ones() as usize;
        let count = signature.members * each;
        self.define("MEMBERS", signature.members);
        self.define("VARYING", signature.varying);
        self.define("EACH_MEMBER", each);
        if properties.has_pointers_in_structs && count > 0 {
            self.define("MORE_FIELDS", format_args!("GLOBAL u8* more[{count}];"));
            self.define("MORE_PARAMETERS", "");
            return self.define("MORE_BUFFER(index)", "arguments.more[index]");
        }
        let list = |item: fn(usize) -> String| (0..count).map(item).collect::<String>();
        self.define("MORE_FIELDS", "");
        self.define("MORE_PARAMETERS", list(|at| format!("GLOBAL u8* more_{at}, ")));
        let choices = list(|at| format!("index == {at} ? more_{at} : "));
        self.define("MORE_BUFFER(index)", format_args!("({choices}buffer_0)"));
    }

    fn define_launch(&mut self, launch: &Launch, signature: Signature) {
        for (index, &(name, binding, value)) in launch.settings.iter().enumerate() {
            match binding {
                // A plain number without a cast, so that `#if` can evaluate it.
                Binding::Variant => self.define(name, value),
                _ if signature.compiles_in(binding) => {
                    self.define(name, format_args!("((u64){value:#x})"))
                }
                _ => self.define(name, format_args!("(call->words[{index}])")),
            }
        }
        if let Some(code) = launch.code.filter(|_| signature.is_specialised) {
            let steps = code
                .steps
                .iter()
                .enumerate()
                .map(|(index, step)| format!("STEP({index}, {step:#x}) "));
            self.define("PROGRAM", steps.collect::<String>());
        }
        if signature.has_words_in_memory {
            self.define("WORDS_IN_MEMORY", "");
        }
        let buffers = || (0..signature.buffers).map(|index| format!("buffer_{index},"));
        for (name, times) in [("UNROLL", ""), ("UNROLL_SOME", "4"), ("UNROLL_MORE", "16")] {
            let times = if signature.is_specialised { times } else { "1" };
            self.define(name, format_args!("_Pragma(\"unroll {times}\")"));
        }
        self.define(
            "PARAMETERS",
            buffers().map(|buffer| format!("GLOBAL u8* {buffer} ")).collect::<String>(),
        );
        self.define("BUFFER_LIST", buffers().collect::<String>());
        self.define("LAST_BUFFER", format_args!("buffer_{}", signature.buffers - 1));
        self.define("IS_SPECIALISED", u8::from(signature.is_specialised));
        self.define("BUFFERS", signature.buffers);
        self.define("WORDS", signature.words);
    }
}
