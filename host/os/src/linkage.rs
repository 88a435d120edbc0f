//! What a statically linked program must do without. It cannot load a shared library safely: the
//! library would bring the system's libc into a process that already has another.
//!
//! This is asked at run time, so that the static and the dynamic program are two links of the same code.

/// Whether this program was started without a dynamic linker.
pub fn is_static() -> bool {
    #[cfg(target_os = "linux")]
    // SAFETY: `getauxval` has no preconditions.
    return unsafe { libc::getauxval(libc::AT_BASE) } == 0;
    #[cfg(not(target_os = "linux"))]
    false
}

/// Keeps a static glibc from loading the modules that `/etc/nsswitch.conf` names, such as mDNS and
/// systemd's. Hosts then come from `/etc/hosts` and DNS, and users from `/etc/passwd`.
pub fn use_built_in_name_services() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if is_static() {
        use std::ffi::{c_char, c_int};

        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
            // SAFETY: both are C strings, as `nss.h` asks. With these it fails only for lack of memory.
            unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    #[test]
    fn the_auxiliary_vector_agrees_with_the_compiler() {
        assert_eq!(super::is_static(), cfg!(target_feature = "crt-static"));
    }
}
