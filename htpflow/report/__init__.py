"""Reports for people: terminal, HTML, Markdown and JUnit. They read only gate.json and profile.json."""
