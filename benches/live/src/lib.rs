//! What a benchmark over sockets needs: servers to start, a client for them, and traffic.

pub mod client;
pub mod process;
pub mod server;

#[path = "../../../src"]
mod src {
    pub mod simulate {
        pub mod trace;
    }
    pub mod wire {
        pub mod exposition;
    }
}

pub use src::simulate::trace;
pub use src::wire::exposition;
