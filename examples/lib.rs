//! The parts of the examples that other examples, the benchmarks and the tests use too. Each file lies in its example's folder.
#![expect(missing_docs, reason = "the examples are read as source")]

pub mod by_hand {
    pub mod model;
}

pub mod cnn {
    pub mod model;
}

pub mod gpt {
    pub mod model;
}

pub mod train {
    pub mod data;
    pub mod idx;
    pub mod model;
    pub mod report;
}

/// The result of a step that can fail in the engine or outside it.
pub type Fallible<T> = Result<T, Box<dyn std::error::Error>>;
