//! The page of figures, `docs/figures.md`. A benchmark replaces its own sections of it, each with
//! the command, the commit and the machine, and leaves every other byte as it is.

mod origin;

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::workspace;
use origin::Origin;

/// The part of the page between `<!-- begin NAME -->` and `<!-- end NAME -->`.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Section {
    Batch,
    Budgets,
    Chips,
    Cores,
    Cycles,
    Draft,
    DraftSlowDisk,
    Engine,
    Gemm,
    Gemv,
    Giant,
    Headline,
    Images,
    MoeAnswers,
    MoeDeep,
    MoePerplexity,
    Ngram,
    NgramMoe,
    Pack,
    Perplexity,
    Plan,
    Resident,
    Scaling,
    Schema,
    Serve,
    Stream,
    Training,
}

pub struct Figures {
    /// `None` if the tables are only printed.
    page: Option<PathBuf>,
    origin: Origin,
}

impl Figures {
    pub fn print_only() -> Self {
        Self { page: None, origin: Origin::detect() }
    }

    /// Fails at once, and not when the measuring is done, if the page lacks a section.
    pub fn open(page: PathBuf) -> Result<Self> {
        let text = read(&page)?;
        for section in Section::value_variants() {
            section.find(&page, &text)?;
        }
        Ok(Self { page: Some(page), origin: Origin::detect() })
    }

    /// Prints `tables`, which are Markdown, and puts them on the page.
    pub fn record(&self, section: Section, tables: &str) -> Result<()> {
        let body = format!("\n\n{}\n\n{}\n\n", self.origin, tables.trim());
        print!("{}", body.trim_start());
        let Some(page) = &self.page else { return Ok(()) };
        // The page may have been edited while the benchmark ran.
        let mut text = read(page)?;
        let body = if text.contains("\r\n") { body.replace('\n', "\r\n") } else { body };
        text.replace_range(section.find(page, &text)?, &body);
        workspace::write(page, text.as_bytes())?;
        eprintln!("recorded in {}", page.display());
        Ok(())
    }

    /// Saves a picture that the page shows.
    pub fn record_picture(&self, name: &str, svg: &str) -> Result<()> {
        let save = |page: &PathBuf| workspace::write(&page.with_file_name(name), svg.as_bytes());
        self.page.as_ref().map_or(Ok(()), save)
    }
}

pub fn page() -> PathBuf {
    workspace::root().join("docs/figures.md")
}

fn read(page: &Path) -> Result<String> {
    fs::read_to_string(page).with_context(|| format!("cannot read {}", page.display()))
}

impl Section {
    /// What lies between its markers.
    fn find(self, page: &Path, text: &str) -> Result<Range<usize>> {
        let name = self.to_possible_value().expect("no value is hidden");
        let [begin, end] = ["begin", "end"].map(|it| format!("<!-- {it} {} -->", name.get_name()));
        let between = || {
            let start = text.find(&begin)? + begin.len();
            let length = text[start..].find("<!--")?;
            text[start + length..].starts_with(&end).then_some(start..start + length)
        };
        between().with_context(|| {
            let page = page.display();
            format!("{page} has no `{begin}` and then `{end}`\n  restore them, or give --no-record")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copy_of_the_page(folder: &Path, edit: impl Fn(String) -> String) -> PathBuf {
        let copy = folder.join("figures.md");
        fs::write(&copy, edit(read(&page()).unwrap())).unwrap();
        copy
    }

    #[test]
    fn a_benchmark_replaces_its_own_section_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        for newline in ["\n", "\r\n"] {
            let copy = copy_of_the_page(folder.path(), |text| text.replace('\n', newline));
            let old = read(&copy).unwrap();
            let figures = Figures::open(copy.clone()).unwrap();
            figures.record(Section::Draft, "| stale |\n").unwrap();
            figures.record(Section::Draft, "| fresh |\n").unwrap();

            let before = old.split_once("<!-- begin draft -->").unwrap().0;
            let after = old.split_once("<!-- end draft -->").unwrap().1;
            let origin = &figures.origin;
            let section =
                format!("<!-- begin draft -->\n\n{origin}\n\n| fresh |\n\n<!-- end draft -->");
            let section = section.replace('\n', newline);
            assert_eq!(read(&copy).unwrap(), [before, &section, after].concat());
        }
    }

    #[test]
    fn a_page_without_a_marker_is_refused_before_the_measuring() {
        let folder = tempfile::tempdir().unwrap();
        for marker in ["<!-- begin gemm -->", "<!-- end gemm -->"] {
            let copy = copy_of_the_page(folder.path(), |text| text.replace(marker, ""));
            let error = Figures::open(copy).err().unwrap().to_string();
            assert!(error.contains(marker) && error.contains("--no-record"), "{error}");
        }
    }
}
