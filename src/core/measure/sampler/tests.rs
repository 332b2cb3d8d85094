//! Measures made-up engines, whose samplers are honest or faulty in known ways.
