pub mod flow;
pub mod seats;
pub mod wallet;
