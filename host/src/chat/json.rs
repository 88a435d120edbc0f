//! JSON whose keys keep their order, as a model was trained to see them, and what it takes in memory.

use std::io;

pub(super) use forebay_checkpoint::StringTracker;
use minijinja::value::ValueKind;

pub(super) type Json = minijinja::Value;

/// `null` is the same as no field.
pub(super) fn field(object: &Json, key: &str) -> Option<Json> {
    object.get_attr(key).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

/// None, of anything but an object.
pub(super) fn entries(object: &Json) -> impl Iterator<Item = (Json, Json)> + use<> {
    let object = object.as_object().filter(|_| object.kind() == ValueKind::Map);
    object.and_then(|object| object.try_iter_pairs()).into_iter().flatten()
}

/// A copy that shares its values with `object`. A key that is there keeps its place.
pub(super) fn with_field(object: &Json, key: &str, value: Json) -> Json {
    Json::from_pairs(entries(object).chain([(key.into(), value)]))
}

pub(super) fn json_text(json: &Json) -> String {
    serde_json::to_string(json).unwrap_or_default()
}

/// The length of [`json_text`], without making it.
pub(super) fn text_bytes(json: &Json) -> usize {
    struct Count(usize);
    impl io::Write for Count {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0 += bytes.len();
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut count = Count(0);
    serde_json::to_writer(&mut count, json).map_or(0, |()| count.0)
}

/// An upper bound on the heap that parsing `json` takes, be it into messages or into a tree.
#[doc(hidden)] // For the command and its server.
pub fn parsed_bytes(json: &[u8]) -> usize {
    /// A B-tree's node, which is the largest form of an object.
    const OBJECT: usize = 704;
    const LIST: usize = 192;
    /// A slot in a list or a map that doubles as it grows, and a short string's block.
    const ITEM: usize = 96;
    /// The text, and the parser's buffer for a string with escapes.
    const BYTE: usize = 3;
    let mut strings = StringTracker::default();
    let signs = json.iter().filter(|&&byte| !strings.push(byte));
    let bytes_of = |sign: &u8| match sign {
        b'{' => OBJECT,
        b'[' => LIST,
        b',' | b':' => ITEM,
        _ => 0,
    };
    ITEM + BYTE * json.len() + signs.map(bytes_of).sum::<usize>()
}
