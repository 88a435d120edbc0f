//! Reads the `label value` lines of `/proc` and of cgroup files.

/// The first number after `label` at the start of a line.
pub fn number_after(text: &str, label: &str) -> Option<u64> {
    let mut words = text
        .lines()
        .map(str::split_whitespace)
        .find(|words| words.clone().next() == Some(label))?;
    words.nth(1)?.parse().ok()
}
