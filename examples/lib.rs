//! The example code that is shared with other examples, the benchmarks and the tests. Each module's file is in the
//! folder of its example.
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

/// A result whose error can come from blobmath or from anywhere else, such as file I/O.
pub type Fallible<T> = Result<T, Box<dyn std::error::Error>>;
