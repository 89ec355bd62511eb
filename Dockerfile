# One image for the operator and for a site. See docs/deployment.md.
FROM python:3.11-slim

RUN apt-get update -qq \
    && apt-get install -y -qq --no-install-recommends nginx-light \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/tppr
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN pip install --no-cache-dir --constraint constraints.txt '.[dicom,flower,privacy]'
COPY docker/operator.sh docker/site.sh /usr/local/bin/

# Keys, models and the downloaded encoder all lie in the user's home.
RUN useradd --uid 10001 --create-home --home-dir /data tppr && install -d -o tppr /exchange
USER tppr
WORKDIR /data
VOLUME /data
CMD ["tppr", "--help"]
