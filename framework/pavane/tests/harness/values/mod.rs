//! What is written can be read back, equal requests are equal, and secrets stay secret.

mod read_back;
mod requests;
mod secrets;
