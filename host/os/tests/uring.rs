//! The tests that need io_uring, which a container's seccomp profile or a sysctl may forbid.
//!
//! The standard harness cannot skip a test at run time. This one asks the kernel first, and reports
//! the tests as ignored where they cannot run.

use libtest_mimic::Arguments;

fn main() {
    #[cfg(all(target_os = "linux", not(feature = "posix")))]
    let trials = linux::trials();
    #[cfg(any(not(target_os = "linux"), feature = "posix"))]
    let trials = Vec::new();
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

#[cfg(all(target_os = "linux", not(feature = "posix")))]
mod linux {
    use std::fs::File;
    use std::os::fd::AsFd;
    use std::sync::Arc;
    use std::time::Duration;
    use std::{io, thread};

    use forebay_os::uring::Uring;
    use forebay_os::{SharedMemory, Span, doorbell};
    use io_uring::{IoUring, Probe};
    use libtest_mimic::Trial;

    pub fn trials() -> Vec<Trial> {
        let refusal = probe().err();
        if let Some(refusal) = &refusal {
            eprintln!("skipping the io_uring tests, since the kernel refuses it: {refusal}");
        }
        let trial = |name, test: fn()| {
            let run = move || {
                test();
                Ok(())
            };
            Trial::test(name, run).with_ignored_flag(refusal.is_some())
        };
        vec![
            trial(
                "a_failure_counts_only_on_the_thread_that_pushed_the_operation",
                a_failure_counts_only_on_the_thread_that_pushed_the_operation,
            ),
            trial(
                "a_drop_waits_for_submitted_operations_and_starts_no_others",
                a_drop_waits_for_submitted_operations_and_starts_no_others,
            ),
        ]
    }

    /// Does not go through [`Uring`], so that a bug there fails the tests and does not skip them.
    /// Linux 5.6 brought both the probe and the plain read and write.
    fn probe() -> io::Result<()> {
        IoUring::new(4)?.submitter().register_probe(&mut Probe::new())
    }

    fn page() -> Span {
        SharedMemory::new(4096).unwrap().map().unwrap()
    }

    fn a_failure_counts_only_on_the_thread_that_pushed_the_operation() {
        let mut ring = Uring::new(4).unwrap();
        let read_only = Arc::new(File::open("/dev/null").unwrap());
        let write = |ring: &mut Uring<()>| {
            ring.push(Arc::clone(&read_only), 0, page(), true, ());
            ring.submit().unwrap();
            doorbell::wait([ring.as_fd()], Some(Duration::from_secs(10))).unwrap();
        };
        thread::scope(|scope| scope.spawn(|| write(&mut ring)).join().unwrap());
        assert_eq!(ring.pop().unwrap().1.unwrap_err().kind(), io::ErrorKind::Interrupted);
        write(&mut ring);
        assert_eq!(ring.pop().unwrap().1.unwrap_err().raw_os_error(), Some(libc::EBADF));
    }

    fn a_drop_waits_for_submitted_operations_and_starts_no_others() {
        let mut ring = Uring::new(4).unwrap();
        let zeros = Arc::new(File::open("/dev/zero").unwrap());
        let [submitted, queued] = [page(), page()];
        [&submitted, &queued].iter().for_each(|memory| memory.copy_in(&[1; 4096]));
        ring.push(Arc::clone(&zeros), 0, submitted.clone(), false, ());
        ring.submit().unwrap();
        ring.push(Arc::clone(&zeros), 0, queued.clone(), false, ());
        drop(ring);
        assert_eq!(Arc::strong_count(&zeros), 1);
        for (memory, expected) in [(submitted, 0), (queued, 1)] {
            let mut bytes = [9u8; 4096];
            memory.copy_out(&mut bytes);
            assert_eq!(bytes, [expected; 4096]);
        }
    }
}
