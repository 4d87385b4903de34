//! The activation functions of the encoder and of a Dense module.

use blobmath::Expr;

#[derive(Clone, Copy)]
pub enum Activation {
    Identity,
    Gelu,
    GeluTanh,
    Relu,
    Sigmoid,
    Silu,
    Tanh,
}

impl Activation {
    /// Looks up a `hidden_act` of `transformers`.
    pub fn named(name: &str) -> Option<Activation> {
        Some(match name {
            "linear" => Activation::Identity,
            "gelu" | "gelu_python" => Activation::Gelu,
            "gelu_accurate" | "gelu_fast" | "gelu_new" | "gelu_python_tanh"
            | "gelu_pytorch_tanh" => Activation::GeluTanh,
            "relu" => Activation::Relu,
            "sigmoid" => Activation::Sigmoid,
            "silu" | "swish" => Activation::Silu,
            "tanh" => Activation::Tanh,
            _ => return None,
        })
    }

    pub fn apply(self, x: Expr) -> Expr {
        match self {
            Activation::Identity => x,
            Activation::Gelu => x.gelu(),
            Activation::GeluTanh => x.gelu_tanh(),
            Activation::Relu => x.relu(),
            Activation::Sigmoid => x.sigmoid(),
            Activation::Silu => x.silu(),
            Activation::Tanh => x.tanh(),
        }
    }
}
