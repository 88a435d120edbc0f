//! The `forebay` command.

use forebay_os::heap::CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn main() -> std::process::ExitCode {
    forebay::cli::main()
}
