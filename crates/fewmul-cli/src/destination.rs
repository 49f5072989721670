//! Where the results of `run` go, and the names that they get if the user gives none.

use std::{
    collections::HashSet,
    ffi::{OsStr, OsString},
    fs,
    path::{self, Path, PathBuf},
};

use fewmul::internal::folder_of;
use image::ImageFormat;

use crate::{Error, Result, picture, text, writer::Writer};

/// The kinds of file that the command reads and writes.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Picture(ImageFormat),
    Npy,
    Npz,
    /// It is only written.
    Json,
}

impl Format {
    /// The format that a path's extension names, in either case.
    pub fn of(path: &Path) -> Option<Self> {
        match path.extension()?.to_ascii_lowercase().to_str()? {
            "npy" => Some(Self::Npy),
            "npz" => Some(Self::Npz),
            "json" => Some(Self::Json),
            other => ImageFormat::from_extension(other)
                .filter(|f| f.reading_enabled())
                .map(Self::Picture),
        }
    }

    fn extension(self) -> &'static str {
        match self {
            Self::Picture(format) => format.extensions_str()[0],
            Self::Npy => "npy",
            Self::Npz => "npz",
            Self::Json => "json",
        }
    }
}

/// Where `-o` sends the results.
pub enum Destination {
    Unset,
    File(PathBuf, Format),
    Folder(PathBuf),
}

impl Destination {
    pub fn new(output: Option<&Path>, jobs: usize) -> Result<Self> {
        let Some(path) = output else { return Ok(Self::Unset) };
        let is_folder = path.is_dir() || path.to_string_lossy().ends_with(path::is_separator);
        let problem = match Format::of(path) {
            _ if is_folder => return Ok(Self::Folder(path.into())),
            Some(format) if jobs == 1 => return Ok(Self::File(path.into(), format)),
            Some(_) => format!("is one file, but there are {jobs} inputs; name a folder"),
            None if jobs > 1 || path.extension().is_none() => return Ok(Self::Folder(path.into())),
            None => {
                "must be a folder, or end in .png, .jpg, .webp, .bmp, .tiff, .npy, .npz or .json"
                    .into()
            }
        };
        Err(Error::Usage(format!("-o '{}' {problem}", path.display())))
    }

    /// Makes the folder, and fails now on what would otherwise fail after the model has run.
    pub fn prepare(&self, writer: &Writer) -> Result<()> {
        match self {
            Self::Unset => Ok(()),
            Self::Folder(path) if path.exists() && !path.is_dir() => {
                Err(Error::write(path, "it exists and is not a folder"))
            }
            Self::Folder(path) => fs::create_dir_all(path).map_err(|e| Error::write(path, e)),
            Self::File(path, _) => writer.check_file(path),
        }
    }
}

/// Derives the names of results from those of their inputs.
///
/// The user has not chosen such a name. So it replaces a file only in a folder that is there for
/// results, and not among the inputs' neighbours or in the current folder.
pub struct Namer {
    /// The folders that hold an input, with links resolved.
    input_folders: HashSet<PathBuf>,
    /// The names that earlier jobs got, in lower case, because some file systems ignore case.
    names_given: HashSet<String>,
}

impl Namer {
    pub fn new<'a>(inputs: impl Iterator<Item = &'a Path>) -> Self {
        // For an input that is a link, both its own folder and its target's are protected.
        let ends = inputs.flat_map(|path| [Some(path.into()), path.canonicalize().ok()]).flatten();
        let folders = ends.filter_map(|path: PathBuf| folder_of(&path).canonicalize().ok());
        Self { input_folders: folders.collect(), names_given: HashSet::new() }
    }

    /// The place in `folder` for the result of `input`.
    pub fn in_folder(
        &mut self,
        folder: &Path,
        input: Option<&Path>,
        format: Format,
        writer: &Writer,
    ) -> PathBuf {
        let real = folder.canonicalize().ok();
        let holds_inputs = real.as_ref().is_some_and(|real| self.input_folders.contains(real));
        let is_current = real == Path::new(".").canonicalize().ok();
        let expendable = |path: &Path| !holds_inputs && (!is_current || picture::is_result(path));
        self.first_free(folder, &stem_of(input), format, writer, expendable)
    }

    /// The place in the current folder for the picture that `input` has given at the output `name`.
    pub fn in_current_folder(
        &mut self,
        input: Option<&Path>,
        name: &str,
        writer: &Writer,
    ) -> PathBuf {
        const LONGEST_NAME: usize = 40;
        // The input may be in the current folder, so its own name will not do.
        let mut stem = stem_of(input);
        let name = String::from_iter(name.chars().take(LONGEST_NAME));
        stem.push(format!("-{}", name.replace(|letter: char| !letter.is_alphanumeric(), "_")));
        let format = Format::Picture(ImageFormat::Png);
        self.first_free(Path::new(""), &stem, format, writer, picture::is_result)
    }

    /// The first of `stem`, `stem-2` and so on that is free or holds an `expendable` file. No name
    /// is given twice, or the results of `a.jpg` and `a.png` would collide.
    fn first_free(
        &mut self,
        folder: &Path,
        stem: &OsStr,
        format: Format,
        writer: &Writer,
        expendable: impl Fn(&Path) -> bool,
    ) -> PathBuf {
        let mut attempt = 0;
        loop {
            attempt += 1;
            let mut name = stem.to_owned();
            if attempt > 1 {
                name.push(format!("-{attempt}"));
            }
            name.push(format!(".{}", format.extension()));
            let path = folder.join(&name);
            let is_free = match fs::symlink_metadata(&path) {
                Err(_) => true,
                // Writing in place is what was asked for, and the writer says why it will not.
                Ok(_) if writer.is_input(&path) => attempt == 1,
                // A link is never replaced, because its target may lie in a protected folder.
                Ok(existing) => !existing.is_symlink() && expendable(&path),
            };
            if is_free && self.names_given.insert(name.to_string_lossy().to_lowercase()) {
                return path;
            }
        }
    }
}

/// An input's name without its extension, and without what would drive a terminal that lists it.
fn stem_of(input: Option<&Path>) -> OsString {
    let stem = input.and_then(Path::file_stem).unwrap_or(OsStr::new("result"));
    let letters = stem.to_string_lossy();
    match letters.contains(text::is_unprintable) {
        true => letters.replace(text::is_unprintable, "_").into(),
        false => stem.to_owned(),
    }
}
