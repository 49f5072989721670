//! The one writer of the user's files. A file appears whole or not at all, and replaces another only
//! where that destroys nothing but an earlier result.

use std::{
    collections::HashSet,
    fs::{self, File, Metadata},
    io::{self, ErrorKind, Read},
    path::{Path, PathBuf},
};

use fewmul_format::is_compiled;
use fewmul_onnx::{is_exported, is_onnx};

/// How much of an existing file is read to tell what it is.
const START_BYTES: u64 = 4096;

/// What a writer writes, which decides the files that it may replace.
#[derive(Clone, Copy)]
pub struct Content {
    /// What messages call such a file, as in "a compiled file".
    pub noun: &'static str,
    /// Whether a file that starts with these bytes is of this kind.
    pub owns_start: fn(&[u8]) -> bool,
    /// Whether a file with this extension, in lower case, may be replaced whatever it holds, unless
    /// that is a model.
    pub owns_extension: fn(&str) -> bool,
}

impl Content {
    /// What [`Session::save`](crate::Session::save) writes.
    pub const COMPILED: Self = Self {
        noun: "a compiled file",
        owns_start: is_compiled,
        owns_extension: |extension| extension == "fewmul",
    };

    /// A quantised or an optimised model.
    pub const ONNX: Self = Self {
        noun: "a model that fewmul has written",
        owns_start: is_exported,
        owns_extension: |extension| extension == "onnx",
    };
}

/// Writes files of one kind.
pub struct Writer {
    content: Content,
    /// The files that must never be replaced, with links resolved.
    inputs: HashSet<PathBuf>,
}

impl Writer {
    /// None of `inputs` will be replaced, under any name.
    pub fn new<'a>(content: Content, inputs: impl IntoIterator<Item = &'a Path>) -> Self {
        let inputs = inputs.into_iter().filter_map(|path| path.canonicalize().ok()).collect();
        Self { content, inputs }
    }

    /// Whether `path` is one of the inputs, or a link to one.
    pub fn is_input(&self, path: &Path) -> bool {
        path.canonicalize().is_ok_and(|real| self.inputs.contains(&real))
    }

    /// Fails where [`Self::write`] would refuse `path`. Call it before long work.
    pub fn check(&self, path: &Path) -> io::Result<()> {
        self.replaceable(path).map(drop)
    }

    /// Has `fill` write a temporary file, and then renames that, which is atomic. A link stays, and
    /// its target is replaced. A replaced file's mode and owner pass to the new one.
    pub fn write<E: From<io::Error>>(
        &self,
        path: &Path,
        fill: impl FnOnce(&File) -> Result<(), E>,
    ) -> Result<(), E> {
        let replaced = self.replaceable(path)?;
        let target = if replaced.is_some() { path.canonicalize()? } else { path.into() };
        let (builder, folder) = (tempfile::Builder::new(), folder_of(&target));
        let file = match replaced {
            // The file that it replaces may be private, so this one is until it has that one's mode.
            Some(_) => builder.tempfile_in(folder)?,
            // `File::create_new` gives the usual permissions.
            None => builder.make_in(folder, |at| File::create_new(at))?,
        };
        fill(file.as_file())?;
        if let Some(replaced) = &replaced {
            inherit_access(file.as_file(), replaced)?;
        }
        file.persist(target).map_err(io::Error::from)?;
        Ok(())
    }

    /// The file at `path` if there is one, or the reason why nothing may be written there.
    fn replaceable(&self, path: &Path) -> io::Result<Option<Metadata>> {
        let refuse = |reason: &str| {
            Err(io::Error::new(ErrorKind::AlreadyExists, format!("{reason}; choose another name")))
        };
        let existing = match fs::metadata(path) {
            Ok(existing) => existing,
            Err(cause) if cause.kind() != ErrorKind::NotFound => return Err(cause),
            Err(_) if path.is_symlink() => return refuse("it is a link to a missing file"),
            Err(_) => return fs::metadata(folder_of(path)).map(|_| None),
        };
        if self.is_input(path) {
            return refuse("it is one of the inputs");
        } else if existing.is_dir() {
            return refuse("it is a folder");
        } else if !existing.is_file() {
            return refuse("it is a pipe, a socket or a device");
        } else if existing.permissions().readonly() {
            // Renaming asks only for the folder's permission, and so would not respect the file's.
            return refuse("it is read-only");
        }

        let mut start = Vec::new();
        File::open(path)?.take(START_BYTES).read_to_end(&mut start)?;
        let Content { noun, owns_start, owns_extension } = self.content;
        let extension = path.canonicalize()?.extension().unwrap_or_default().to_ascii_lowercase();
        if start.is_empty() || owns_start(&start) {
            Ok(Some(existing))
        } else if is_onnx(&start) || is_compiled(&start) {
            refuse(&format!("it holds a model, and is not {noun}"))
        } else if owns_extension(&extension.to_string_lossy()) {
            Ok(Some(existing))
        } else {
            // It might hold a model's external weights, which have no signature.
            refuse(&format!("it exists and is not {noun}"))
        }
    }
}

fn inherit_access(file: &File, replaced: &Metadata) -> io::Result<()> {
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, fchown};
        // Only root may give a file away, and only to its own groups may another user pass one.
        let _ = fchown(file, None, Some(replaced.gid()));
        let _ = fchown(file, Some(replaced.uid()), None);
    }
    file.set_permissions(replaced.permissions())
}

/// The folder that `path` is in, which is `.` for a bare name.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
