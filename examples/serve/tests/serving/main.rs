//! The server as its clients see it. The first run downloads the model.
#![cfg(target_os = "linux")]

mod chats;
mod embeddings;
mod faults;
mod folders;
mod load;
mod mixed_load;
mod server;
