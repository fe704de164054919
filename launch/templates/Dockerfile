FROM python:{{python}}-slim
WORKDIR /job
COPY {{wheel}} {{constraints}} ./
RUN pip install --no-cache-dir --constraint {{constraints}} "{{requirement}}"
COPY . .
