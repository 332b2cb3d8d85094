mod address;
pub use address::BaseUrl;
