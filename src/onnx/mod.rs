//! Runs and fine-tunes ONNX models. The [manual](https://docs.rs/crate/blobmath/latest/source/docs/onnx.md) lists the operators and the limits.
//!
//! ```
//! use blobmath::{onnx::Model, *};
//!
//! let model = Model::open("tests/fixtures/onnx/classifier.onnx")?;
//! let images = Blob::zeros([5, 3, 16, 16], DType::F32)?;
//! let [logits] = model.run([("images", &images)], ["logits"])?;
//! assert_eq!(logits.shape(), [5, 10]);
//! # Ok::<(), Error>(())
//! ```

mod build;
mod call;
mod execute;
mod file;
mod graph;
mod import;
mod operators;
mod order;
mod patterns;
mod port;
mod proto;
mod schedule;
mod shape_cache;
mod tensors;
mod traces;
mod value;

use std::{fmt, path::Path, sync::Arc};

use self::{
    file::Source,
    graph::{Origin, Program, Role},
    traces::Traces,
};
use crate::{
    Blob, Expr, Many, Result,
    base::{ensure, error},
    nn::{Module, Name, Parameters},
};
pub use port::{Extent, Port};

/// An ONNX model, with its weights.
///
/// Any number of threads may run one model at once, each in its own context. Its [`Parameters`] are the file's float
/// initializers, under their own names, so it can be trained, saved and [prepared](Parameters::prepare) like any other
/// model.
pub struct Model {
    program: Arc<Program>,
    traces: Traces,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
}

/// Builds a doc test that has a `model` and its input `images`.
macro_rules! example {
    ($($line:literal),*) => {
        concat!(
            "```\n# use blobmath::{onnx::*, *};\nlet model = Model::open(\"tests/fixtures/onnx/classifier.onnx\")?;\n",
            "# let images = Blob::zeros([5, 3, 16, 16], DType::F32)?;\n",
            $($line, "\n",)*
            "# Ok::<(), Error>(())\n```"
        )
    };
}
use example;

impl Model {
    /// Loads a model from a file, and any external data from the same folder.
    ///
    #[doc = example!("assert_eq!(model.inputs().len(), 1);")]
    ///
    /// # Errors
    ///
    /// `Io` if a file cannot be read, `Format` if it is damaged, and `Unsupported` with a list of all unsupported
    /// operators, attributes and types.
    pub fn open(path: impl AsRef<Path>) -> Result<Model> {
        let path = path.as_ref();
        Source::open(path).and_then(import::model).map_err(|error| error.during(path.display()))
    }

    /// Like [`Model::open`], but loads from the bytes of a file. The model must have no external data.
    ///
    /// ```
    /// let bytes = std::fs::read("tests/fixtures/onnx/classifier.onnx").unwrap();
    /// let model = blobmath::onnx::Model::from_bytes(&bytes)?;
    /// assert_eq!(model.outputs()[0].name(), "logits");
    /// # Ok::<(), blobmath::Error>(())
    /// ```
    pub fn from_bytes(bytes: &[u8]) -> Result<Model> {
        import::model(Source::of_bytes(bytes)).map_err(|error| error.during("Model::from_bytes"))
    }

    /// The inputs that a run needs, in the file's order.
    ///
    #[doc = example!("assert_eq!(model.inputs()[0].to_string(), \"images: f32 (batch,3,height,width)\");")]
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// The outputs that a run can return, in the file's order.
    ///
    #[doc = example!("assert_eq!(model.outputs()[0].to_string(), \"logits: f32 (batch,10)\");")]
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// Runs the model on named inputs, like ONNX Runtime's `InferenceSession.run`. `outputs` is an array or a `Vec` of
    /// output names, and the results come back in the same kind of container.
    ///
    #[doc = example!("let [logits] = model.run([(\"images\", &images)], [\"logits\"])?;", "assert_eq!(logits.shape(), [5, 10]);")]
    ///
    /// # Errors
    ///
    /// `Argument` for a missing or unknown name, and `DType` or `Shape` for an input that does not match the model's
    /// declaration. An error from an operator names its node.
    pub fn run<'a, M: Many<Item: AsRef<str>>>(
        &'a self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Expr<'a>>)>,
        outputs: M,
    ) -> Result<M::Of<Blob>> {
        let outputs = self.traces.run(&self.program, self.bind(inputs)?, self.find(outputs)?)?;
        Ok(M::collect(outputs.into_iter()))
    }

    /// Like [`Model::run`], but returns lazy expressions, which can be differentiated. If a shape depends on the data,
    /// the part of the model that leads up to it is evaluated immediately.
    ///
    #[doc = example!(
        "let [logits] = model.expressions([(\"images\", &images)], [\"logits\"])?;",
        "assert_eq!(logits.sum(..).grad(&images).eval()?.shape(), images.shape());"
    )]
    pub fn expressions<'a, M: Many<Item: AsRef<str>>>(
        &'a self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Expr<'a>>)>,
        outputs: M,
    ) -> Result<M::Of<Expr<'a>>> {
        let outputs =
            execute::outputs(&self.program, self.bind(inputs)?, &self.find(outputs)?, true)?;
        Ok(M::collect(outputs.into_iter()))
    }

    /// Checks the named inputs, and puts them in the model's order.
    fn bind<'a>(
        &self,
        given: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Expr<'a>>)>,
    ) -> Result<Vec<Expr<'a>>> {
        let mut bound = vec![None; self.inputs.len()];
        for (name, value) in given {
            let index = port::position("input", &self.inputs, name.as_ref())?;
            let earlier = bound[index].replace(self.inputs[index].accept(value.into())?);
            ensure!(earlier.is_none(), Argument, "the input {:?} is given twice", name.as_ref());
        }
        let missing = |port| error!(Argument, "an input is missing: {port}");
        bound
            .into_iter()
            .zip(&self.inputs)
            .map(|(it, port)| it.ok_or_else(|| missing(port)))
            .collect()
    }

    fn find(&self, names: impl IntoIterator<Item: AsRef<str>>) -> Result<Vec<usize>> {
        names
            .into_iter()
            .map(|name| port::position("output", &self.outputs, name.as_ref()))
            .collect()
    }

    /// Drops the traces first, because they borrow the weights.
    fn program_mut(&mut self) -> &mut Program {
        self.traces = Traces::default();
        Arc::get_mut(&mut self.program).expect("only traces share the program")
    }
}

fn name_of<'a>(outer: &'a Name, name: &'a dyn fmt::Display, role: Role) -> Name<'a> {
    match role {
        Role::Plain => outer.then(name),
        Role::Statistic => outer.then_statistic(name),
        Role::Weights => outer.then_weights(name),
        Role::TransposedWeights => outer.then_transposed_weights(name),
    }
}

impl Parameters for Model {
    fn visit<'s>(&'s self, outer: &Name, see: &mut dyn FnMut(&Name, &'s Blob)) {
        for origin in &self.program.values {
            if let Origin::Initializer { name, blob, role: Some(role), .. } = origin {
                see(&name_of(outer, name, *role), blob);
            }
        }
    }

    fn visit_mut<'s>(&'s mut self, outer: &Name, see: &mut dyn FnMut(&Name, &'s mut Blob)) {
        let program = self.program_mut();
        program.nodes.iter_mut().for_each(graph::Node::forget);
        for origin in &mut program.values {
            if let Origin::Initializer { name, blob, role: Some(role), .. } = origin {
                see(&name_of(outer, name, *role), blob);
            }
        }
    }

    /// The graph stays in the mode that it was exported in. Training only turns off the packed copies of the weights,
    /// because the weights change in every step.
    fn set_training(&mut self, is_training: bool) {
        for origin in &mut self.program_mut().values {
            if let Origin::Initializer { blob, role: Some(_), .. } = origin {
                blob.keep_packed(!is_training);
            }
        }
    }
}

/// Runs a model that has exactly one input, and returns its first output.
impl Module for Model {
    fn forward<'a>(&'a self, x: Expr<'a>) -> Expr<'a> {
        let ([input], [output, ..]) = (&self.inputs[..], &self.outputs[..]) else {
            let counts = [self.inputs.len(), self.outputs.len()];
            return error!(
                Argument,
                "forward: the model has {} inputs and {} outputs: use `expressions`",
                counts[0],
                counts[1]
            )
            .into();
        };
        self.expressions([(input.name(), x)], [output.name()]).map(|[y]| y).into()
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Model")
            .field("inputs", &self.inputs)
            .field("outputs", &self.outputs)
            .finish_non_exhaustive()
    }
}

/// Lists the inputs, the outputs, the size of the weights, and the operators that are left after folding and fusing.
impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (side, ports) in [("input", &self.inputs), ("output", &self.outputs)] {
            ports.iter().try_for_each(|port| writeln!(f, "{side:<7}{port}"))?;
        }
        let stored = self.program.values.iter().filter_map(Origin::blob);
        let bytes: usize = stored.map(|blob| blob.len() * blob.dtype().size()).sum();
        writeln!(
            f,
            "{:.1} MB of weights, in {} parameters and other constants",
            bytes as f64 / 1e6,
            self.named().len()
        )?;
        let counts = self.program.operator_counts().into_iter();
        f.write_str(
            &Vec::from_iter(counts.map(|(name, count)| format!("{count} {name}"))).join(", "),
        )
    }
}
