//! The prompt cache: a conversation with its KV cache and recurrent state, in one file that is
//! replaced whole after each turn.
//!
//! ```text
//! magic | header's length (u64) | header (JSON) | the state's pages | SHA-256 of all before it
//! ```

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::chat::{ChatMessage, parsed_bytes};
use crate::checksum::{ChecksumReader, ChecksumWriter};
use crate::cli::console::note;
use crate::cli::output::OutputFile;
use crate::scheduler::SequenceSlot;
use crate::session::identity::identity;
use crate::{Error, KvType, Model, Session};

const MAGIC: &[u8; 16] = b"forebay cache 1\n";
const MAX_HEADER_BYTES: u64 = 64 << 20;
const FLAG: &str = "--prompt-cache";

/// The fields' names are stored.
#[derive(Serialize, Deserialize)]
struct Header {
    model: String,
    identity: String,
    messages: Vec<ChatMessage>,
    tokens: Vec<u32>,
    /// The name of the KV cache's type, unless that is F16.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    kv_type: Option<String>,
    /// The pages' number and their bytes in all, which differ between numbers of chips.
    pages: (usize, usize),
    /// The strength and the modelled cache's size, if the routing preferred cached experts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    preference: Option<(f32, u32)>,
    /// The KV blocks that the sliding-window layers have pages for, unless that is all of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    window_blocks: Option<BTreeSet<usize>>,
}

pub(crate) struct PromptCache<'a> {
    path: &'a Path,
    model: &'a Model,
    identity: String,
    /// The heap that reading the header may take.
    room: usize,
}

/// A cache of the right model, read up to its pages.
pub(crate) struct Saved<'a> {
    path: &'a Path,
    header: Header,
    reader: ChecksumReader,
}

fn read(reader: &mut ChecksumReader, bytes: usize) -> io::Result<Vec<u8>> {
    let mut buffer = vec![0; bytes];
    reader.read(&mut buffer).map_err(explain_end)?;
    Ok(buffer)
}

fn explain_end(error: io::Error) -> io::Error {
    if error.kind() == ErrorKind::UnexpectedEof { refusal("it is cut short") } else { error }
}

fn stored_kv_type(model: &Model) -> Option<String> {
    (model.kv_type() != KvType::F16).then(|| model.kv_type().to_string())
}

fn refusal(cause: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("{cause}\ndelete it, or give {FLAG} another file"))
}

fn extent(page_bytes: impl ExactSizeIterator<Item = usize>) -> (usize, usize) {
    (page_bytes.len(), page_bytes.sum())
}

fn preference(session: &Session) -> Option<(f32, u32)> {
    session.model.routing()?.preference().map(|it| (it.strength, it.capacity))
}

impl<'a> PromptCache<'a> {
    /// Fails now if the file could not be written later.
    pub fn new(path: &'a Path, model: &'a Model) -> Result<Self, Error> {
        if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
            return Err(Error::usage(format!(
                "{FLAG} {} is not a regular file\nname one",
                path.display()
            )));
        }
        OutputFile::create(FLAG, path, model)?;
        Ok(Self { path, model, identity: identity(model)?, room: usize::MAX })
    }

    pub fn within(self, room: usize) -> Self {
        Self { room, ..self }
    }

    /// `None` if there is no file yet, or an empty one.
    pub fn open(&self) -> Result<Option<Saved<'a>>, Error> {
        let open = || {
            let file = match File::open(self.path) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                file => file?,
            };
            if file.metadata()?.len() == 0 {
                return Ok(None);
            }
            let mut reader = ChecksumReader::new(file);
            if !read(&mut reader, MAGIC.len()).is_ok_and(|magic| magic == MAGIC) {
                return Err(refusal("it is not a prompt cache of this version"));
            }
            let length = u64::from_le_bytes(read(&mut reader, 8)?.try_into().unwrap_or_default());
            let too_large = || refusal("its conversation does not fit in --memory");
            let header = match length {
                ..=MAX_HEADER_BYTES if length as usize > self.room / 4 => return Err(too_large()),
                ..=MAX_HEADER_BYTES => read(&mut reader, length as usize)?,
                _ => return Err(refusal("it is damaged")),
            };
            if header.capacity() + parsed_bytes(&header) > self.room {
                return Err(too_large());
            }
            let header = serde_json::from_slice::<Header>(&header).ok();
            let header = header.ok_or_else(|| refusal("it is damaged"))?;
            if header.identity != self.identity {
                return Err(refusal(format_args!(
                    "it was made with another model, {}",
                    header.model
                )));
            }
            Ok(Some(Saved { path: self.path, header, reader }))
        };
        open().map_err(Error::file("use", self.path))
    }

    pub fn save(&self, messages: &[ChatMessage], session: &mut Session) -> Result<(), Error> {
        let preference = preference(session);
        let engine = &mut session.engine;
        let sequence = SequenceSlot::FIRST.sequence();
        let pages = engine.state_pages(sequence);
        let header = Header {
            model: self.model.name().to_owned(),
            identity: self.identity.clone(),
            kv_type: stored_kv_type(self.model),
            messages: messages.to_vec(),
            tokens: engine.tokens(sequence).to_vec(),
            pages: extent(pages.iter().map(|page| page.bytes)),
            preference,
            window_blocks: engine.window_blocks(sequence),
        };
        let unwritable = |error| Error::file("write", self.path)(error);
        let header = serde_json::to_vec(&header).map_err(|error| unwritable(error.into()))?;

        let file = OutputFile::create(FLAG, self.path, self.model)?.private()?;
        let mut writer = ChecksumWriter::new(file.writer()?);
        let mut bytes = Vec::new();
        let mut write = |bytes: &[u8]| writer.write(bytes).map_err(unwritable);
        write(&[&MAGIC[..], &(header.len() as u64).to_le_bytes(), &header].concat())?;
        for page in pages {
            engine.read_state(page, &mut bytes)?;
            write(&bytes)?;
        }
        writer.seal().map_err(unwritable)?;
        file.commit()
    }
}

impl Saved<'_> {
    pub fn messages(&self) -> &[ChatMessage] {
        &self.header.messages
    }

    /// Loads the KV cache and recurrent state into the session, and returns the messages.
    pub fn restore(self, session: &mut Session) -> Result<Vec<ChatMessage>, Error> {
        let Self { path, header, mut reader } = self;
        let unusable = |error| Error::file("use", path)(error);
        let tokens = header.tokens.len();
        let context = session.context();
        if tokens > context {
            let cause =
                format!("it holds {tokens} tokens, and the context is {context}\nraise --context");
            return Err(unusable(io::Error::other(cause)));
        }
        // The pages may have another machine's rounding, which must not pass into the prefix cache.
        if session.scheduler.disk_tier.is_some() {
            return Ok(header.messages);
        }
        if header.preference != preference(session) {
            note(format_args!(
                "{} was made with another routing of experts, so its text is prefilled again",
                path.display()
            ));
            return Ok(header.messages);
        }
        let engine = &mut session.engine;
        let sequence = SequenceSlot::FIRST.sequence();
        if header.kv_type != stored_kv_type(&session.model) {
            note(format_args!(
                "{} was made with another --kv-type, so its text is prefilled again",
                path.display()
            ));
            return Ok(header.messages);
        }
        let pages = engine.restore(sequence, &header.tokens, header.window_blocks.as_ref())?;
        if extent(pages.iter().map(|page| page.bytes)) != header.pages {
            note(format_args!(
                "{} was made on other chips, so its text is prefilled again",
                path.display()
            ));
            engine.roll_back(sequence, 0);
            return Ok(header.messages);
        }
        for saved in pages {
            let bytes = read(&mut reader, saved.bytes).map_err(unusable)?;
            if let Some(page) = saved.page {
                engine.write_state(page, &bytes)?;
            }
        }
        if !reader.verify().map_err(explain_end).map_err(unusable)? {
            return Err(unusable(refusal("it is damaged")));
        }
        Ok(header.messages)
    }
}
