//! The process's allocator. It is set in the library so that the Python entry point has it too.

#[global_allocator]
static ALLOCATOR: std::alloc::System = std::alloc::System;
