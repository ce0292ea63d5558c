import pytest


@pytest.fixture
def new_page(browser):
    """A function that opens a URL in a new tab. A script error or a cross-origin request fails the test."""
    context, errors = browser.new_context(), []
    context.set_default_timeout(60_000)

    def open_page(url):
        page, origin = context.new_page(), "/".join(url.split("/")[:3]) + "/"
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Failed to load resource" in message.text or errors.append(message.text))
        page.on("request", lambda request: request.url.startswith(origin) or errors.append(request.url))
        page.goto(url)
        return page

    yield open_page
    context.close()
    assert errors == []
