import pytest

from relutail.readers import files


@pytest.fixture(scope="session")
def read(tmp_path_factory):
    """Reads text or bytes as a file, whose name tells nothing of its format."""
    file = tmp_path_factory.mktemp("read") / "data"

    def read(content, **options):
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return files.read(str(file), **options)

    return read
