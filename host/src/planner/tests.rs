//! The planner against the verifier.
