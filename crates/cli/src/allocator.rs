//! The process's allocator. It is set in the library so that the Python entry point has it too.

use kvferry_host::CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;
